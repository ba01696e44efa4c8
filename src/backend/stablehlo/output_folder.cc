#include "backend/stablehlo/output_folder.h"

#include <absl/strings/escaping.h>

#include <set>

#include "backend/stablehlo/entry_state.h"
#include "backend/stablehlo/module_writer.h"
#include "backend/stablehlo/obstacles.h"
#include "backend/stablehlo/stored_variables.h"
#include "ir/diagnostics.h"
#include "ir/graph_def.h"
#include "local/text.h"
#include "model/model_paths.h"
#include "support/text.h"

namespace graphshard {
namespace {

using hlo::Shape;
using nlohmann::json;

constexpr int kManifestVersion = 1;

bool has_fixed_form(const Variable& variable) {
  return hlo::is_supported(variable.type) && variable.shape.is_fully_known() && !variable.is_opaque;
}

json describe_variable(const ShardedVariable& sharded, const Mesh& mesh) {
  const Variable& variable = sharded.variable;
  if (!has_fixed_form(variable)) return nullptr;
  json cuts = json::array();
  for (const auto& [dimension, split] : sharded.layout.cuts()) {
    const auto name = [&](int64_t axis) { return mesh.axes()[axis].name; };
    cuts.push_back({{"dimension", dimension},
                    {"axes", mapped(split.axes.to_vector(), name)},
                    {"unit", split.unit.scale},
                    {"parts", split.parts}});
  }
  return {{"name", printable(variable.name)},
          {"dtype", type_name(variable.type)},
          {"shape", variable.shape.dims.value_or(Shape())},
          {"cuts", cuts}};
}

std::vector<EmittedCollective> collectives_in(Function& entry) {
  std::vector<EmittedCollective> found;
  any_within(entry.body().nodes(), [&](const Node& node) {
    if (is_collective(node)) {
      found.push_back({node.op(),
                       axes_of(node),
                       static_cast<double>(node.attr(kBytesAttr).integer()),
                       {node.origin()},
                       node.graph().function()});
    }
    return false;
  });
  return found;
}

class StablehloBackend : public Backend {
 public:
  std::vector<std::vector<EmittedCollective>> emit(const Compilation& compilation) override {
    const LocalProgram& local = compilation.local;
    hlo::refuse_obstacles(local);
    manifest_ = {
        {"version", kManifestVersion}, {"mesh", json::array()}, {"signatures", json::object()}};
    for (const auto& [name, size] : local.mesh.axes())
      manifest_["mesh"].push_back({{"name", name}, {"size", size}});
    manifest_["variables"] = mapped(
        local.variables, [&](const auto& each) { return describe_variable(each, local.mesh); });
    add_checkpoint(compilation);
    for (const Entry& entry : local.entries) {
      if (!entry.is_signature) add_initializer(local, entry);
    }
    bool has_open_sizes = false;
    for (size_t e = 0; e < local.entries.size(); ++e) {
      if (local.entries[e].is_signature) has_open_sizes |= add_signature(compilation, e);
    }
    if (has_open_sizes) add_program(compilation);
    files_[std::string(kManifestFile)] =
        manifest_.dump(1, ' ', false, json::error_handler_t::replace) + "\n";
    return mapped(local.entries,
                  [](const Entry& entry) { return collectives_in(*entry.function); });
  }

  std::vector<std::string> write(const Compilation& compilation,
                                 const CopyProgress& progress) override {
    compilation.model.object_graph = {};
    return write_model_folder(compilation.model, files_, compilation.destination, progress);
  }

 private:
  void add_checkpoint(const Compilation& compilation) {
    const bool has_values = !compilation.model.checkpoint.empty();
    manifest_["checkpoint"] = has_values ? json("variables/variables") : json();
    json& stored = manifest_["stored"] = json::array();
    for (auto [key, slice, variable] : hlo::stored_tensors(compilation.facts.program())) {
      if (variable >= 0 && !has_fixed_form(compilation.local.variables[variable].variable))
        variable = -1;
      stored.push_back(
          {{"key", key}, {"slice", slice}, {"variable", variable < 0 ? json() : json(variable)}});
      if (variable >= 0 && has_values) valued_.insert(variable);
    }
  }

  void add_initializer(const LocalProgram& local, const Entry& entry) {
    const json module = add_module(local, entry, {}, "init");
    for (const json& result : module["results"]) {
      if (result["kind"] == "variable") valued_.insert(result["name"].get<int64_t>());
    }
    // What a node that is left out would have written has no value.
    for (const Node* node : hlo::nodes_to_leave_out(entry)) {
      for (const Value input : node->inputs()) valued_.erase(variable_number(*input.node));
    }
    if (module["results"].empty()) {
      files_.erase(module["file"]);
    } else {
      manifest_["initializer"] = module;
    }
  }

  // Returns whether an input has an open size.
  bool add_signature(const Compilation& compilation, size_t number) {
    const EntryPoint& point = compilation.entries[number];
    const Entry& entry = compilation.local.entries[number];
    const std::vector<Node*>& fed = compilation.facts.program().entries[number].function->args();
    json& signature =
        manifest_["signatures"][point.key] = {{"entry", number}, {"inputs", json::array()}};
    std::vector<Shape> shapes;
    bool is_open = false;
    bool has_ranks = true;
    for (size_t i = 0; i < point.inputs.size(); ++i) {
      const EntryPoint::Input& input = point.inputs[i];
      const DataType type = fed[i]->output().type();
      const bool is_passed = hlo::is_supported(type);
      if (input.key.empty() && is_passed)
        fail("--emit stablehlo takes no sparse or ragged input, as '{}' has", point.key);
      if (input.key.empty()) continue;
      const std::optional<Shape>& stated = input.feed.shape.dims;
      json& described = signature["inputs"].emplace_back(
          json{{"key", input.key},
               {"dtype", is_passed ? json(type_name(type)) : json()},
               {"shape", stated ? json(*stated) : json()}});
      if (!is_passed) continue;
      if (input.default_value != nullptr) {
        const TensorView value = input.default_value->attr("value").tensor();
        described["default"] = {{"shape", value.shape().dims.value_or(Shape())},
                                {"bytes", absl::BytesToHexString(hlo::stored_bytes(value))}};
      }
      hlo::note_fed_layout(*entry.function->args()[i],
                           *compilation.sharded.layout_of(fed[i]->output()),
                           compilation.local.mesh);
      const Facts& facts = compilation.facts.of(fed[i]->output());
      shapes.push_back(mapped(facts.dims, [&](Dim size) -> int64_t {
        return std::llround(compilation.facts.symbols().estimate(size));
      }));
      is_open |= !input.feed.shape.is_fully_known();
      has_ranks &= facts.has_rank;
    }
    signature["outputs"] = output_keys(*compilation.model.find_signature(point.key), point);
    entry.function->set_attr(hlo::kValuedAttr, attr::integers({valued_.begin(), valued_.end()}));
    if (has_ranks)
      signature["module"] =
          add_module(compilation.local, entry, shapes, std::to_string(number), is_open);
    return is_open;
  }

  // Null for an op that is only run.
  static json output_keys(const Signature& signature, const EntryPoint& point) {
    json keys = json::array();
    for (const Endpoint& output : signature.outputs) {
      if (output.tensors.size() != 1)
        fail("--emit stablehlo gives no sparse or ragged result, as '{}' is", output.key);
      keys.push_back(point.outputs[keys.size()].fetch.index == kRunOnly ? json()
                                                                        : json(output.key));
    }
    return keys;
  }

  // Null if the model fails at sizes that were only assumed.
  json add_module(const LocalProgram& local, const Entry& entry, const std::vector<Shape>& shapes,
                  std::string_view name, bool are_assumed = false) {
    try {
      if (!entry.is_signature)
        entry.function->set_attr(hlo::kValuedAttr,
                                 attr::integers({valued_.begin(), valued_.end()}));
      auto [text, module] = hlo::write_module(local, entry, shapes);
      module["input_shapes"] = shapes;
      files_[module["file"] = fmt::format("{}/{}.mlir", kModulesFolder, name)] = std::move(text);
      return module;
    } catch (const hlo::Unsupported& error) {
      const std::string message =
          "XLA cannot run it, so --emit stablehlo is refused: " + error.message;
      if (error.node == nullptr) throw_error(message);
      throw_at(*error.node, message + hlo::advice_for(*error.node));
    } catch (const hlo::Invalid& error) {
      if (are_assumed) return nullptr;
      if (error.node == nullptr) throw_error(error.message);
      throw_at(*error.node, error.message);
    }
  }

  // From this a module is written for each other shape.
  void add_program(const Compilation& compilation) {
    LocalProgram local = compilation.local;
    Target anywhere = compilation.target;
    anywhere.devices.clear();
    annotate(local, anywhere);
    files_[manifest_["program"] = fmt::format("{}/program.pb", kModulesFolder)] =
        write_graph_def(*local.module);
    remove_annotations(local);
  }

  json manifest_ = json::object();
  std::set<int64_t> valued_;
  std::map<std::string, std::string> files_;
};

}  // namespace

std::unique_ptr<Backend> stablehlo_backend() { return std::make_unique<StablehloBackend>(); }

}  // namespace graphshard
