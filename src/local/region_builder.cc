#include "local/region_builder.h"

#include "local/schedule.h"
#include "ops/kernels.h"

namespace graphshard {
namespace {

NewAttrs list_of(DataType element) {
  return {{"element_dtype", attr::type(can_be_listed(element) ? element : DataType::kVariant)}};
}

}  // namespace

void set_devices_since(size_t first_id, Node& last, DeviceSet devices) {
  const auto is_new = [&](const Node& node) { return node.id() >= first_id && is_in_a_step(node); };
  if (devices.axes.empty() || !is_new(last)) return;
  reached_from({&last}, [&](Node& node, const auto& reach) {
    set_devices(node, devices);
    for_each_source(node, [&](Node& source) {
      if (is_new(source)) reach(source);
    });
  });
}

bool can_be_listed(DataType type) {
  return type == DataType::kVariant || (type != DataType::kResource && can_be_cut(type) &&
                                        !type_name(type).starts_with("float8"));
}

Value new_list(Builder& b, DataType element, int64_t slots) {
  return b.op("TensorListReserve", {b.integer(-1), b.integer(slots)}, list_of(element));
}

Value put_in_list(Builder& b, Value list, Value slot, Value element) {
  if (!can_be_listed(element.type())) element = b.op("OptionalFromValue", {element});
  return b.op("TensorListSetItem", {list, slot, element});
}

Value take_from_list(Builder& b, Value list, Value slot, DataType type) {
  const Value element = b.op("TensorListGetItem", {list, slot, b.integer(-1)}, list_of(type));
  if (can_be_listed(type)) return element;
  return b.op(
      "OptionalGetValue", {element},
      {{"output_types", attr::types({type})}, {"output_shapes", attr::shapes({StaticShape()})}});
}

Value empty_tensor(Builder& b, DataType type) {
  if (type == DataType::kVariant) return new_list(b, DataType::kFloat, 0);
  return b.constant(type == DataType::kString ? encode_strings({0}, {})
                                              : encode_reals(type, {0}, {}));
}

Value empty_element(Builder& b, DataType type) {
  return empty_tensor(b, can_be_listed(type) ? type : DataType::kVariant);
}

Node* add_twin(LocalProgram& program, Node& original, Graph& into) {
  Node* twin = into.add_copy(original, original.name());
  for (const Value output : original.outputs())
    program.give_shape(twin->output(output.index), output);
  if (const auto work = program.work.find(&original); work != program.work.end())
    program.work.emplace(twin, OpWork(work->second));
  return twin;
}

void restate_types(Node& owner) {
  Function& region = *regions_of(owner)[0];
  const std::vector<DataType> results =
      mapped(region.results(), [](const Node* result) { return result->input(0).type(); });
  const bool is_loop = owner.is(kLoopOp);
  owner.set_attr(is_loop ? "T" : "Tout", attr::types(results));
  owner.set_attr("Tin",
                 attr::types(types_of(owner.inputs().subspan(is_loop ? results.size() : 1))));
}

void remove_node(LocalProgram& program, Node& node) {
  for (const Value output : node.outputs()) program.shapes.erase(output);
  program.work.erase(&node);
  node.graph().remove(&node);
}

}  // namespace graphshard
