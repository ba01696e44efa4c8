#include "emit/function_library.h"

#include "ir/call_graph.h"
#include "spmd/local_program.h"
#include "support/wire.h"

namespace graphshard {
namespace {

// A ConfigProto that keeps Grappler from going over the function again for each device.
std::string without_optimizer() {
  const std::string rewrite_options = WireWriter().integer(19, 1).take();
  return WireWriter().bytes(10, WireWriter().bytes(10, rewrite_options).view()).take();
}

}  // namespace

void note_statefulness(Function& function) {
  const std::vector<Node*> nodes = function.body().nodes();
  function.set_stateful(std::any_of(nodes.begin(), nodes.end(), [](const Node* node) {
    return !is_function_arg(*node) && !is_function_result(*node) && node->is_stateful();
  }));
}

Node* partitioned_call(Builder& builder, Function& function, const std::vector<Value>& inputs) {
  std::vector<DataType> results;
  for (const ArgSignature& result : function.signature().outputs) results.push_back(result.type);
  return builder.node(function.is_stateful() ? "StatefulPartitionedCall" : "PartitionedCall",
                      inputs,
                      {{"f", attr::function({function.name()})},
                       {"Tout", attr::types(results)},
                       {"config_proto", attr::string(without_optimizer())}});
}

Function& FunctionLibrary::add(std::string_view name, const std::function<void(Function&)>& fill) {
  Function& function = *output_.add_function(fmt::format("graphshard_{}", name));
  fill(function);
  function.set_attr("_noinline", attr::boolean(true));
  note_statefulness(function);
  return function;
}

Function& FunctionLibrary::shared(const std::string& key, std::string_view name,
                                  const std::function<void(Function&)>& fill) {
  if (const auto found = shared_.find(key); found != shared_.end()) return *found->second;
  Function& function = add(name, fill);
  shared_[key] = &function;
  return function;
}

Function& FunctionLibrary::first_argument(const std::vector<DataType>& types) {
  Function& condition =
      shared("condition " + attr::types(types).bytes, "condition", [&](Function& f) {
        for (const DataType type : types) f.add_arg("carried", type);
        f.add_result("go_on", Builder(f.body()).op("Identity", {f.args()[0]->output()}));
      });
  condition.remove_attr("_noinline");
  return condition;
}

Node* FunctionLibrary::call(Builder& builder, Function& function,
                            const std::vector<Value>& inputs) const {
  // A call by name starts sooner, but all of its function must run on the one device. It cannot
  // stand in another function that is called by name: tf.saved_model.load would not find it.
  if (!target_.has_gpus) return builder.node(function.name(), inputs);
  return partitioned_call(builder, function, inputs);
}

void FunctionLibrary::bring_functions_of(const Node& node) {
  Graph scratch(originals_, nullptr);
  copy_functions_named_by(*scratch.add_copy(node, "caller"), output_);
}

Node* FunctionLibrary::copy(const Node& node, Graph& into) {
  Node* made = into.add_copy(node, node.name());
  bool names_functions = false;
  for (const Attr& attr : node.attrs()) {
    if (attr.key.starts_with('_') && attr.key != "_kernel") made->remove_attr(attr.key);
    names_functions |= !attr.value.functions().empty();
  }
  if (names_functions && !has_regions(node)) bring_functions_of(node);
  return made;
}

}  // namespace graphshard
