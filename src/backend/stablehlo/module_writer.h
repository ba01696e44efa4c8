// One entry of a local program, for inputs of given shapes, as a StableHLO module.
#pragma once

#include <nlohmann/json.hpp>

#include "local/program.h"
#include "stablehlo/code.h"

namespace graphshard::hlo {

// On an entry's argument: for each dimension that it is fed in shards of, that and its axes.
inline constexpr std::string_view kFedCutsAttr = "_fed_cuts";

// `main` is what each device runs.
struct WrittenModule {
  std::string text;
  // Its arguments, results and checks, as docs/xla.md describes them.
  nlohmann::json interface;
};

void note_fed_layout(Node& argument, const Layout& layout, const Mesh& mesh);

// `shapes` has one for each argument that is a tensor of numbers. Raises Invalid and Unsupported.
WrittenModule write_module(const LocalProgram& program, const Entry& entry,
                           const std::vector<Shape>& shapes);

}  // namespace graphshard::hlo
