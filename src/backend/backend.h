// What turns a scheduled local program into a runnable output.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "analysis/program_facts.h"
#include "local/program.h"
#include "model/edits/entry_points.h"
#include "model/model_writer.h"
#include "target/target.h"

namespace graphshard {

// One collective of the output; it may carry many tensors.
struct EmittedCollective {
  std::string_view op;
  AxisList axes;
  double bytes;  // That each device gives it.
  std::vector<Origin> origins;
  const Function* region;  // Of the local program.
};

// A model and what has been decided for it. The entries of both programs are those of `entries`.
struct Compilation {
  Model& model;
  std::span<const EntryPoint> entries;
  const ProgramFacts& facts;
  const ShardedProgram& sharded;
  const LocalProgram& local;
  const Target& target;
  const ModelDestination& destination;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Builds the output in memory. Returns the collectives of each entry.
  virtual std::vector<std::vector<EmittedCollective>> emit(const Compilation& compilation) = 0;
  // Returns notes for the user.
  virtual std::vector<std::string> write(const Compilation& compilation,
                                         const CopyProgress& progress) = 0;
};

}  // namespace graphshard
