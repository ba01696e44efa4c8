#include "driver/large_constants.h"

#include "ir/builder.h"

namespace graphshard {
namespace {

// The rest of 2 GiB is for the nodes.
constexpr double kMostConstantBytes = 1792 << 20;
constexpr size_t kSmallestMovedConstant = 64 << 10;

std::vector<const Node*> constants_of(Function& entry) {
  std::vector<const Node*> constants;
  for (std::vector<Function*> pending = {&entry}; !pending.empty();) {
    Function* region = pending.back();
    pending.pop_back();
    for (const Node* node : region->body().nodes()) {
      if (node->is("Const")) constants.push_back(node);
      for (Function* inner : regions_of(*node)) pending.push_back(inner);
    }
  }
  return constants;
}

// Returns the node that fills the variable.
Node* move_to_asset(Model& model, Node& constant) {
  const std::string name = fmt::format("graphshard_constant_{}", model.assets.size());
  const TensorView tensor = constant.attr("value").tensor();
  const NewAttrs attrs = {{"dtype", attr::type(tensor.type())},
                          {"shape", attr::shape(tensor.shape())},
                          {"shared_name", attr::string(name)}};
  Node* handle = Builder(constant.graph(), name).node("VarHandleOp", {}, attrs);
  // These put it in the constant's loop or branch.
  for (Node* control : constant.controls()) handle->add_control(control);
  constant.set_op("ReadVariableOp");
  constant.remove_attr("value");
  constant.add_input(handle->output());
  if (Function* function = constant.graph().function()) function->set_stateful(true);

  Builder b(model.module->graph(), name);
  const Value path = b.string(name);
  model.assets.push_back({path.name(), name, tensor.bytes()});
  const Value parsed =
      b.op("ParseTensor", {b.op("ReadFile", {path})}, {{"out_type", attrs[0].value}});
  const Value value = b.op("EnsureShape", {parsed}, {attrs[1]});
  return b.node("AssignVariableOp", {b.op("VarHandleOp", {}, attrs), value});
}

}  // namespace

ConstantNames constants_past_limit(const Program& program, std::span<const EntryPoint> entries,
                                   const Target& target) {
  ConstantNames large;
  ConstantNames needed_to_load;
  double bytes = 0;
  for (size_t e = 0; e < entries.size(); ++e) {
    for (const Node* constant : constants_of(*program.entries[e].function)) {
      const size_t size = constant->attr("value").bytes().size();
      bytes += static_cast<double>(size);
      if (size < kSmallestMovedConstant) continue;
      (entries[e].is_signature ? large : needed_to_load)
          .emplace(constant->origin().function, constant->origin().node);
    }
  }
  // A GPU may need functions of its own.
  if (bytes * (target.has_gpus ? target.num_devices() : 1) <= kMostConstantBytes) return {};
  for (const auto& name : needed_to_load) large.erase(name);
  return large;
}

void move_constants_to_assets(Model& model, const ConstantNames& names) {
  if (names.empty()) return;
  model.assets = model.all_assets();
  std::vector<Node*> assigns;
  for (const auto& [function_name, node_name] : names) {
    Function* function = model.module->find_function(function_name);
    Node* node = (function != nullptr ? function->body() : model.module->graph()).find(node_name);
    if (node != nullptr && node->is("Const")) assigns.push_back(move_to_asset(model, *node));
  }
  extend_init_op(model, std::move(assigns));
}

}  // namespace graphshard
