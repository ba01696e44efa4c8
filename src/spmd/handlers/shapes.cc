// Ops that read or state sizes, which differ between a tensor and its shards.
#include "spmd/handlers.h"

namespace graphshard {
namespace {

std::vector<Size> global_sizes(LocalBuilder& b, std::span<const Dim> dims) {
  return mapped(dims, [&](Dim size) { return b.global_size(size); });
}

void known_contents(OpPartitioner& n) {
  const Facts& facts = n.facts(n.result_tensor());
  const DataType type = n.node().output().type();
  const std::vector<Size> elements = global_sizes(n.builder(), facts.contents);
  n.results = {facts.rank() == 0 ? n.builder().scalar(elements[0], type)
                                 : n.builder().vector(elements, type)};
}

void shape_query(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  for (int i = 0; i < n.node().num_inputs(); ++i) {
    const Value operand = n.node().input(i);
    const DataType type = n.node().output(i).type();
    if (!n.facts(i).has_rank) {
      const std::string_view op = n.node().is("ShapeN") ? "Shape" : n.node().op();
      n.results.push_back(
          b.op(op, {n.region().get_as_is(operand)},
               op == "Rank" ? NewAttrs() : NewAttrs{{"out_type", attr::type(type)}}));
      continue;
    }
    const std::vector<Size> sizes = global_sizes(b, n.facts(i).dims);
    Size count = n.node().is("Rank") ? std::ssize(sizes) : 1;
    for (size_t d = 0; d < sizes.size() && n.node().is("Size"); ++d)
      count = b.multiply(count, sizes[d]);
    n.results.push_back(n.node().op().starts_with("Shape") ? b.vector(sizes, type)
                                                           : b.scalar(count, type));
  }
}

// The shape that a Reshape's kernel would give the whole tensor.
Value reshaped_whole(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const Value given = b.vector(n.elements(1));
  const auto product = [&](Value sizes, Value least) {
    return Size(b.reduce("Prod", b.op("Maximum", {sizes, least}), {0}, false));
  };
  const Value has_zero = b.reduce("Any", b.op("Equal", {given, b.scalar(0)}), {0}, false);
  const Size open = b.floor_divide(
      product(b.vector(global_sizes(b, n.sizes(0))), b.cast(has_zero, DataType::kInt64)),
      product(given, b.scalar(1)));
  return b.op("SelectV2", {b.op("Equal", {given, b.scalar(-1)}), open.value, given});
}

// An empty shard cannot tell what -1 stands for. And where its size was taken to be known, all that
// follows is cut by that: a call in which it is another must fail.
void open_reshape(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const ShapeOperand& shape = n.rule().shape_operands[0];
  const auto is_unknown = [](const ShapeOperand::Element& e) { return e.size.is_unknown(); };
  if (std::ranges::none_of(shape.elements, is_unknown)) {
    const Value whole = reshaped_whole(n);
    const Value assumed = b.vector(global_sizes(b, n.sizes(n.result_tensor())));
    const Value message = b.string(fmt::format(
        "'{}' gives an empty tensor a shape that its sizes in other calls do not lead to:",
        n.node().origin().node));
    const Value agrees = b.reduce("All", b.op("Equal", {whole, assumed}), {0}, false);
    Node* check = b.node("Assert", {agrees, message, whole}, {{"summarize", attr::integer(-1)}});
    return n.run_kernel()->add_control(check);
  }
  // Grappler joins two Reshapes, after which an empty tensor's -1 stands for another size.
  const bool is_empty = std::ranges::any_of(n.sizes(0), [](Dim size) { return size.is(0); });
  if (is_empty || !n.layout(0).cuts().empty()) {
    const Value whole = reshaped_whole(n);
    std::vector<Size> local = n.local_shape(shape);
    for (int d = 0; d < std::ssize(local); ++d) {
      if (!is_unknown(shape.elements[d])) continue;
      local[d] = b.element(whole, d);
      const Split split = n.split(n.result_tensor(), d);
      if (split.is_replicated()) continue;
      n.define_new_size(n.sizes(n.result_tensor())[d], local[d]);
      local[d] = b.extent_of(local[d], split);
    }
    n.set_elements(1, local);
  }
  n.run_kernel();
}

void squeeze(OpPartitioner& n) {
  std::vector<int64_t> ones;
  for (int d = 0; d < n.rank(0); ++d) {
    if (n.sizes(0)[d].is(1)) ones.push_back(d);
  }
  n.results = n.operands;
  if (!ones.empty()) n.run_kernel()->set_attr("squeeze_dims", attr::integers(ones));
}

StaticShape shape_of_shards(OpPartitioner& n, StaticShape shape, const Layout& layout) {
  for (const auto& [d, split] : layout.cuts()) {
    if (!shape.dims || d >= std::ssize(*shape.dims)) continue;
    int64_t& size = (*shape.dims)[d];
    const int shards = n.mesh().num_shards(split.axes);
    size = size >= 0 && size % shards == 0 && split.unit.is(1) ? size / shards : -1;
  }
  return shape;
}

void ensure_shape(OpPartitioner& n) {
  n.run_kernel()->set_attr(
      "shape", attr::shape(shape_of_shards(n, n.node().attr("shape").shape(), n.layout(0))));
}

// A list's element shape is its first operand; an array's is an attr.
void new_collection(OpPartitioner& n) {
  Node& node = n.node();
  const Value handle = node.is("TensorArrayGatherV3") ? node.input(0) : node.output(0);
  const Layout& held = n.held_by(handle);
  if (handle.type() == DataType::kVariant && !held.is_replicated() && n.facts(0).rank() == 1) {
    n.set_elements(0, n.local_shape({0, {}, true}, &held));
  }
  Node* local = n.run_kernel();
  if (node.has_attr("element_shape")) {
    local->set_attr("element_shape",
                    attr::shape(shape_of_shards(n, node.attr("element_shape").shape(), held)));
  }
}

void without_shape_attrs(OpPartitioner& n) {
  n.run_kernel()->set_attr("output_shapes", attr::shapes({StaticShape()}));
}

// Only the run can tell that the value has the variable's shape.
void assign_whole(OpPartitioner& n) {
  const Layout& held = n.held_by(n.node().input(0));
  if (!held.is_replicated()) {
    const Value whole = n.builder().ensure_shape(n.operands[1], n.sizes(0));
    n.operands[1] = reshard(n.builder(), {whole, {}}, n.sizes(0), held, 0);
  }
  n.run_kernel();
}

// A scalar bool is its own truth.
void to_bool(OpPartitioner& n) {
  n.results = n.operands;
  if (n.operands[0].type() != DataType::kBool || !n.facts(0).has_rank || n.rank(0) > 0)
    n.run_kernel();
}

void one_hot(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const auto axis = static_cast<int>(n.node().attr("axis").integer());
  const int result = n.result_tensor();
  const Size first = n.begin(result, axis < 0 ? n.rank(result) - 1 : axis);
  n.operands[0] = b.op("Sub", {b.cast(n.operands[0], DataType::kInt64), b.scalar(first)});
  infer_attrs_from_inputs(*n.run_kernel());
}

void diagonal(OpPartitioner& n) {
  const int half = n.rank(0) / 2;
  for (const auto& [d, split] : n.layout(0).cuts()) {
    n.operands[0] =
        n.builder().slice(n.operands[0], 2 * half, half + d, n.begin(0, d), n.extent(0, d));
  }
  n.run_kernel();
}

// For ops some of whose results lack a split factor, and are the same on every shard.
void kernel(OpPartitioner& n) { n.run_kernel(); }

void relayout_like(OpPartitioner& n) { n.results = {n.operands[0]}; }

void requantization_range(OpPartitioner& n) {
  const AxisList axes = AxisList::of_mask(n.layout(0).split_axes());
  n.run_kernel();
  n.results = {n.builder().all_reduce(n.results[0], axes, Reduction::kMin, sizeof(float)),
               n.builder().all_reduce(n.results[1], axes, Reduction::kMax, sizeof(float))};
}

// TensorFlow's shape inference goes wrong on diagonals whose sizes it does not know, and a shard
// has lost those of the whole tensor. So it is told the sizes that are not split, or nothing.
void matrices_of_diagonals(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const Dims sizes = n.unsplit_sizes(0);
  const size_t batch_rank = n.rank(n.result_tensor()) - 2;
  const bool is_known = all_static(std::span(sizes).subspan(batch_rank));
  n.operands[0] = is_known ? b.ensure_shape(n.operands[0], sizes) : b.hide_shape(n.operands[0]);
  n.run_kernel();
}

void with_hidden_shapes(OpPartitioner& n) {
  for (const int i : {0, 1}) n.operands[i] = n.builder().hide_shape(n.operands[i]);
  n.run_kernel();
}

void with_hidden_result(OpPartitioner& n) {
  n.run_kernel();
  n.results[0] = n.builder().hide_shape(n.results[0]);
}

}  // namespace

HandlerTable shape_handlers() {
  return {{"shape_query", shape_query},
          {"known_contents", known_contents},
          {"open_reshape", open_reshape},
          {"squeeze", squeeze},
          {"diagonal", diagonal},
          {"kernel", kernel},
          {"relayout_like", relayout_like},
          {"requantization_range", requantization_range},
          {"matrices_of_diagonals", matrices_of_diagonals},
          {"with_hidden_shapes", with_hidden_shapes},
          {"with_hidden_result", with_hidden_result},
          {"ensure_shape", ensure_shape},
          {"new_collection", new_collection},
          {"without_shape_attrs", without_shape_attrs},
          {"one_hot", one_hot},
          {"assign_whole", assign_whole},
          {"to_bool", to_bool}};
}

}  // namespace graphshard
