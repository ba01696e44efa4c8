#include "driver/variable_sources.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "ir/builder.h"
#include "ir/diagnostics.h"
#include "ir/traversal.h"

namespace graphshard {
namespace {

// Those that the signatures need, or might if nothing were fed.
std::vector<Node*> needed_variables(Model& model) {
  Graph& graph = model.module->graph();
  std::vector<Node*> roots;
  absl::flat_hash_set<const Node*> fed;
  for (const Signature& signature : model.signatures) {
    for (const Endpoint& output : signature.outputs) {
      for (const std::string& name : output.tensors) roots.push_back(graph.find_tensor(name).node);
    }
    for (const Endpoint& input : signature.inputs) {
      for (const std::string& name : input.tensors) fed.insert(graph.find_tensor(name).node);
    }
  }
  std::erase(roots, nullptr);
  std::vector<Node*> variables = needed_in_order(graph, roots);
  std::erase_if(variables,
                [&](const Node* node) { return !is_variable_node(*node) || fed.contains(node); });
  return variables;
}

// A GraphDef has lost its SaverDef, but keeps the saver's nodes under their usual names.
bool find_saver_nodes(Model& model) {
  const Graph& graph = model.module->graph();
  for (const char* save : {"save/control_dependency", "save/Identity"}) {
    if (graph.find("save/Const") == nullptr || graph.find("save/restore_all") == nullptr ||
        graph.find(save) == nullptr)
      continue;
    model.saver = Saver{"save/Const:0", fmt::format("{}:0", save), "save/restore_all"};
    return true;
  }
  return false;
}

// As TF1's default saver does, it keys each variable by its node's name.
void add_saver(Model& model, const std::vector<Node*>& variables) {
  Builder b(model.module->graph(), "save");
  const Value filename = b.string("model");
  std::vector<std::string> keys;
  std::vector<Value> values;
  for (Node* variable : variables) {
    keys.emplace_back(variable->name());
    const bool is_resource = variable->is("VarHandleOp");
    values.push_back(is_resource ? b.op("ReadVariableOp", {variable->output()},
                                        {{"dtype", attr::copy(variable->attr("dtype"))}})
                                 : variable->output());
  }
  std::vector<Value> operands = {filename, b.strings(keys),
                                 b.strings(std::vector<std::string>(keys.size()))};
  Node* restored = b.node("RestoreV2", operands, {{"dtypes", attr::types(types_of(values))}});
  std::vector<Node*> assigns;
  for (int i = 0; i < std::ssize(variables); ++i) {
    assigns.push_back(b.node(variables[i]->is("VarHandleOp") ? "AssignVariableOp" : "Assign",
                             {variables[i]->output(), restored->output(i)}));
  }
  operands.insert(operands.end(), values.begin(), values.end());
  Node* saved = b.named("save/control_dependency", "Identity", {filename});
  saved->add_control(b.node("SaveV2", operands));
  Node* restore_all = b.after(assigns);
  restore_all->rename("save/restore_all");
  model.saver = Saver{filename.name(), saved->output().name(), std::string(restore_all->name())};
}

// Null for each that has none.
std::vector<Node*> initializers_of(const Model& model, const std::vector<Node*>& variables) {
  const Graph& graph = model.module->graph();
  absl::flat_hash_map<std::string_view, std::string_view> listed;
  for (const VariableNames& names : model.listed_variables())
    listed.try_emplace(split_tensor_name(names.handle).first, names.initializer);
  std::vector<Node*> found;
  for (const Node* variable : variables) {
    const auto name = listed.find(variable->name());
    found.push_back(name != listed.end() ? graph.find_tensor(name->second).node
                                         : graph.find(fmt::format("{}/Assign", variable->name())));
  }
  return found;
}

}  // namespace

// The init op is named in one way only, whichever the model used.
void extend_init_op(Model& model, std::vector<Node*> steps) {
  Graph& graph = model.module->graph();
  Node* init = graph.find_tensor(model.init_op()).node;
  if (const Collection* tables = model.find_collection("table_initializer");
      tables != nullptr && init == nullptr) {
    for (const std::string_view name : tables->items())
      steps.push_back(graph.find_tensor(name).node);
  }
  std::erase(steps, nullptr);
  if (!steps.empty()) {
    if (init != nullptr) steps.push_back(init);
    init = Builder(graph).after(steps);
    init->rename("graphshard/init");
  }
  model.remove_signature(kInitSignature);
  if (init == nullptr) return;
  const std::string key(kInitSignature);
  model.add_signature({key, {}, {{key, {std::string(init->name())}}}});
}

void provide_for_variables(Model& model, std::optional<ModelFormat> output_format) {
  const std::vector<Node*> variables = needed_variables(model);
  const bool has_checkpoint = !model.checkpoint.empty();
  const bool lacks_checkpoint = model.format == ModelFormat::kSavedModel && !has_checkpoint;
  // Then a loader restores nothing: the init op or the calls set the variables, as they do metrics.
  if (lacks_checkpoint && !model.saver && model.find_collection("variables") == nullptr)
    return extend_init_op(model, {});
  if (output_format && lacks_checkpoint && !variables.empty()) {
    fail(
        "the model's variables have no values: variables/variables.index is missing (--checkpoint "
        "names another checkpoint)");
  }
  if (!model.saver && !variables.empty() && !find_saver_nodes(model)) add_saver(model, variables);
  std::vector<Node*> initializers;
  if (!has_checkpoint) initializers = initializers_of(model, variables);
  if (!has_checkpoint && output_format == ModelFormat::kSavedModel) {
    model.saver.reset();  // A loader would try to restore.
    for (size_t i = 0; i < variables.size(); ++i) {
      if (initializers[i] == nullptr)
        fail_at(*variables[i],
                "the variable has no initialiser: give its values with --checkpoint");
    }
  }
  extend_init_op(model, std::move(initializers));
}

}  // namespace graphshard
