// How `OpPartitioner` makes a node's operands fit its split.
#include "ir/diagnostics.h"
#include "local/replication.h"
#include "ops/traits.h"
#include "spmd/op_partitioner.h"

namespace graphshard {

std::vector<Size> OpPartitioner::elements(int operand) {
  const Facts& known = facts(operand);
  const int64_t count = known.static_shape().num_elements();
  expect(count >= 0, "an operand of known size");
  std::vector<Size> found;
  Value flat;
  for (int position = 0; position < count; ++position) {
    if (known.has_contents && known.contents[position].is_static()) {
      found.emplace_back(known.contents[position].scale);
      continue;
    }
    if (!flat) {
      flat = region_.get_replicated(node_.input(operand));
      if (known.rank() != 1) flat = builder().flatten(flat);
    }
    found.push_back(builder().element(flat, position));
  }
  return found;
}

void OpPartitioner::set_elements(int operand, const std::vector<Size>& elements) {
  LocalBuilder& b = builder();
  const DataType type = node_.input(operand).type();
  const int rank = facts(operand).rank();
  operands[operand] = rank == 0 ? b.scalar(elements[0], type) : b.vector(elements, type);
  if (rank > 1) {
    operands[operand] =
        b.op("Reshape", {operands[operand], b.integers({facts(operand).dims[0].scale, -1})});
  }
}

std::vector<Size> OpPartitioner::local_shape(const ShapeOperand& shape, const Layout* held) {
  LocalBuilder& b = builder();
  std::vector<Size> local = elements(shape.operand);
  for (int position = 0; position < std::ssize(local); ++position) {
    if (shape.is_hint) {
      const Split split =
          held != nullptr ? held->at(position)
          : position >= std::ssize(shape.elements) || shape.elements[position].factor == kWhole
              ? Split()
              : assignment_[shape.elements[position].factor];
      Size& size = local[position];
      if (split.is_replicated() || (size.is_static() && size.number < 0)) continue;
      size = size.is_static() ? b.extent(size.number, split)
                              : b.select(b.op("Less", {size.value, b.scalar(0)}), size,
                                         b.extent_of(size, split));
      continue;
    }
    const ShapeOperand::Element& element = shape.elements[position];
    if (element.factor == kWhole || assignment_[element.factor].is_replicated()) {
      // With -1 in it, the shape of an empty shard would be ambiguous.
      if (!element.size.is_unknown()) local[position] = b.global_size(element.size);
      continue;
    }
    const Factor& factor = rule_.factors[element.factor];
    if (factor.resizes && element.size.is_unknown()) continue;  // The handler knows it.
    Size length =
        b.extent(factor.resizes ? element.size : factor.size, assignment_[element.factor]);
    if (is_padded(element.factor)) length = b.maximum(length, least_length(element.factor));
    local[position] = b.multiply(length, b.global_size(element.minor));
  }
  return local;
}

// The length that a short shard is padded to.
Size OpPartitioner::least_length(int factor) {
  const Factor& known = rule_.factors[factor];
  if (known.pads_if_empty) return known.least;
  return builder().minimum(known.least, builder().global_size(known.size));
}

// If the operand turns out to be 1 long, all need the first shard's one row.
void OpPartitioner::stretch(int operand, int dimension) {
  LocalBuilder& b = builder();
  const int factor = rule_.factor_of(operand, dimension);
  const Dim own = sizes(operand)[dimension];
  if (factor == kWhole || assignment_[factor].is_replicated() || own == rule_.factors[factor].size)
    return;
  const Value tensor = operands[operand];
  // Each layer of attention takes the same mask.
  const std::tuple key(tensor, dimension, rule_.factors[factor].size, assignment_[factor].unit);
  if (const Value known = value_or(region_.stretched, key)) {
    operands[operand] = known;
    return;
  }
  const Value is_one = b.equal(b.global_size(own), 1);
  const auto rows_if = [&](int64_t if_one, int64_t otherwise) {
    return b.slice(tensor, rank(operand), dimension, 0, b.select(is_one, if_one, otherwise));
  };
  const Value row = b.all_gather(rows_if(-1, 0), assignment_[factor].axes, dimension, 0);
  // An empty shard of the result must get no row.
  const Size length = b.extent(rule_.factors[factor].size, assignment_[factor]);
  const Value needed =
      b.slice(row, rank(operand), dimension, 0, b.select(is_one, b.minimum(length, 1), 0));
  region_.stretched[key] = operands[operand] = b.concat({needed, rows_if(0, -1)}, dimension);
  b.state_shape(operands[operand], sizes(operand), layout(operand));
}

void OpPartitioner::prepare_operands() {
  LocalBuilder& b = builder();
  for (int i = 0; i < node_.num_inputs(); ++i) {
    const bool is_handle = facts(i).is_handle();
    const bool misfits = is_handle && !runs_once_ && layout(i) != held_by(node_.input(i));
    operands.push_back(misfits && rule_.holds_elements(i) ? stage_variable(i)
                                                          : region_.operand(node_, i));
  }
  if (!is_split()) {
    // Grappler drops a Reshape with just one unknown size if the others are its operand's.
    if (node_.is("Reshape") && !rule_.shape_operands.empty() && facts(1).has_static_shape())
      check_shape_operand(rule_.shape_operands[0]);
    return;
  }
  define_new_sizes();
  check_operand_sizes();
  for (const DimDetail& detail : rule_.details) {
    if (detail.may_broadcast) stretch(detail.tensor, detail.dimension);
  }
  for (int factor = 0; factor < std::ssize(assignment_); ++factor) {
    if (!is_padded(factor)) continue;
    const Size length = b.extent(rule_.factors[factor].size, assignment_[factor]);
    const Size lacking = b.maximum(b.subtract(least_length(factor), length), 0);
    for (int i = 0; i < node_.num_inputs(); ++i) {
      const int d = rule_.dimension_of(i, factor);
      if (d < 0) continue;
      operands[i] = b.pad(operands[i], rank(i), d, 0,
                          b.multiply(lacking, b.global_size(rule_.detail(i, d).minor)));
      b.state_shape(operands[i], sizes(i), layout(i));
    }
  }
  for (const ShapeOperand& shape : rule_.shape_operands) {
    if (facts(shape.operand).has_static_shape()) set_elements(shape.operand, local_shape(shape));
  }
}

Value OpPartitioner::read_variable(Value handle, AttrValue type) {
  return in_order(builder().node("ReadVariableOp", {handle}, {{"dtype", attr::copy(type)}}))
      ->output();
}

// An op that cannot work on a variable as it is laid out gets a copy in a layout that suits it.
Value OpPartitioner::stage_variable(int operand) {
  LocalBuilder& b = builder();
  const Node& handle = *node_.input(operand).node;
  if (!handle.is("VarHandleOp"))
    fail_at(node_, "its split does not suit the layout of its list, which cannot be resharded");
  const EncodedAttr type = attr::copy(handle.attr("dtype"));
  const Value stored = read_variable(region_.get_as_is(node_.input(operand)), type.view());
  const Layout& held = held_by(node_.input(operand));
  b.state_shape(stored, sizes(operand), held);
  const Value copy = reshard(b, {stored, held}, sizes(operand), layout(operand), bytes(operand));
  const Value scratch =
      b.op("VarHandleOp", {},
           {{"dtype", type},
            {"shape", attr::shape({})},
            {"shared_name",
             attr::string(fmt::format("{}/staged", handle.attr("shared_name").string()))}});
  state_varying_axes(scratch, layout(operand).split_axes());
  in_order(b.node("AssignVariableOp", {scratch, copy}));
  staged_variables_.emplace_back(operand, scratch);
  return scratch;
}

void OpPartitioner::unstage_variable(int operand, Value scratch) {
  if (declared_effect(node_) == Effect::kReadsVariables) return;
  LocalBuilder& b = builder();
  const Value copy = read_variable(scratch, scratch.node->attr("dtype"));
  const Layout& held = held_by(node_.input(operand));
  b.state_shape(copy, sizes(operand), layout(operand));
  const Value stored = reshard(b, {copy, layout(operand)}, sizes(operand), held, bytes(operand));
  in_order(b.node("AssignVariableOp", {region_.get_as_is(node_.input(operand)), stored}));
}

}  // namespace graphshard
