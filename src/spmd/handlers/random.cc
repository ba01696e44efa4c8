// TensorFlow's random ops are Philox: block i of a tensor's numbers is a function of a key and of a
// counter plus i. Each run of a shard's elements starts the op's stateless twin at its own block.
#include "ops/traits.h"
#include "spmd/handlers.h"

namespace graphshard {
namespace {

// What the kernels set aside for each element, in blocks.
constexpr int64_t kBlocksReservedForEachElement = 256;
constexpr int64_t kBlocksForEachTruncatedNormal = 64;

struct Stream {
  Value key;      // uint64[1]
  Value counter;  // int64[2]: the low half, then the high.
  Value algorithm;
};

// `verify` gives an unseeded op and the node that draws for it the same numbers, and pairs them so.
void name_source_of_draw(Node& local, const Node& global) {
  if (is_seeded(global)) return;
  const Origin origin = global.origin();
  local.set_attr("_draws_for", attr::string(fmt::format("{}:{}", origin.function, origin.node)));
}

// It also needs each device's shard, where that is not the device's own number.
void note_order_of_shards(Node& local, const Layout& layout, const Mesh& mesh) {
  if (layout.is_replicated()) return;
  const AxisList axes = layout.cuts()[0].split.axes;
  if (axes == mesh.splitting_axes()) return;
  std::vector<int64_t> shards(mesh.num_devices());
  for (int d = 0; d < mesh.num_devices(); ++d) shards[d] = mesh.shard_of(d, axes);
  local.set_attr("_draws_shards", attr::integers(shards));
}

Value kept_on_host(LocalBuilder& b, std::string_view op, const std::vector<Value>& inputs,
                   const NewAttrs& attrs = {}) {
  const Value made = b.once(op, inputs, attrs);
  made.node->set_attr(kBookkeepingAttr, attr::boolean(true));
  return made;
}

NewAttrs table_of_integers(std::string_view name) {
  return {{"shared_name", attr::string(name)},
          {"key_dtype", attr::type(DataType::kInt64)},
          {"value_dtype", attr::type(DataType::kInt64)}};
}

// An op that several signatures run has one stream in a Session, and one for each signature under
// tf.saved_model.load. That loader shows itself by giving each HashTableV2 node a table of its own.
// Returns 1 under it, and else 0.
Size has_a_stream_for_each_signature(LocalBuilder& b) {
  const NewAttrs probe = table_of_integers("graphshard/loader_probe");
  const Value one = b.integers({1}, DataType::kInt64);
  const Value filled = b.once("LookupTableImportV2", {b.once("HashTableV2", {}, probe), one, one});
  const Value size = b.once("LookupTableSizeV2", {b.once("HashTableV2", {}, probe)});
  size.node->add_control(filled.node);
  return Size(b.once("Sub", {b.scalar(1), size}));
}

Value stream_number(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  Partitioning& all = n.region().partitioning();
  const SeededOps::Stream stream = all.seeded_ops().stream_of(n.node());
  if (!stream.is_shared()) return b.scalar(stream.number);
  const int64_t apart = all.seeded_ops().entry_of(n.node()) * all.seeded_ops().num_streams();
  const Value offset = b.once("Mul", {has_a_stream_for_each_signature(b).value, b.scalar(apart)});
  return b.once("AddV2", {offset, b.scalar(stream.number)});
}

// A seeded op moves on with every run. How far it has come is kept in a table on the first device,
// which unlike a variable needs no initialiser and no place in a checkpoint.
Value reserve_blocks(OpPartitioner& n, Size count) {
  LocalBuilder& b = n.builder();
  const Value stream = stream_number(n);
  const Value table =
      kept_on_host(b, "MutableHashTableV2", {}, table_of_integers("graphshard/random_streams"));
  // With this known first, nothing can make a call give up the model's mutex before the store.
  const Value blocks = b.scalar(b.multiply(count, kBlocksReservedForEachElement));
  const Value used = kept_on_host(b, "LookupTableFindV2", {table, stream, b.scalar(0)});
  if (!count.is_static()) used.node->add_control(b.once("Identity", {blocks}).node);
  const Value moved = b.once("AddV2", {used, blocks});
  Node* store = n.in_order(kept_on_host(b, "LookupTableInsertV2", {table, stream, moved}).node);
  const Value first = b.once("Identity", {used});
  first.node->add_control(store);
  return first;
}

Stream stream_of(OpPartitioner& n, Size count) {
  LocalBuilder& b = n.builder();
  const Node& node = n.node();
  const Value philox = b.integer(1);
  if (node.op().ends_with("V2"))
    return {n.operands[1], b.bitcast(n.operands[2], DataType::kInt64), n.operands[3]};
  if (node.op().starts_with("Stateless")) {
    Node* scrambled = b.node("StatelessRandomGetKeyCounter", {n.operands[1]});
    return {scrambled->output(0), b.bitcast(scrambled->output(1), DataType::kInt64), philox};
  }
  if (is_seeded(node)) {
    return {b.integers({node.attr("seed").integer()}, DataType::kUint64),
            b.vector({Size(reserve_blocks(n, count)), node.attr("seed2").integer()}), philox};
  }
  const Value drawn =
      b.once("RandomUniformInt", {b.integers({3}), b.scalar(0), b.scalar(INT64_MAX)});
  name_source_of_draw(*drawn.node, node);
  drawn.node->set_attr("_draws_key", attr::boolean(true));
  return {b.bitcast(b.slice(drawn, 1, 0, 0, 1), DataType::kUint64), b.slice(drawn, 1, 0, 1, 2),
          philox};
}

Value advanced(LocalBuilder& b, Value counter, Size blocks) {
  if (blocks.is(0)) return b.bitcast(counter, DataType::kUint64);
  const Size low = b.element(counter, 0);
  const Size moved = b.add(low, blocks);
  const Value carries = b.op("LogicalAnd", {b.op("Less", {low.value, b.scalar(0)}),
                                            b.op("GreaterEqual", {moved.value, b.scalar(0)})});
  const Size high = b.add(b.element(counter, 1), Size(b.cast(carries, DataType::kInt64)));
  return b.bitcast(b.vector({moved, high}), DataType::kUint64);
}

std::string stateless_twin(std::string_view op) {
  if (op == "RandomStandardNormal") return "StatelessRandomNormalV2";
  return fmt::format("{}{}{}", op.starts_with("Stateless") ? "" : "Stateless", op,
                     op.ends_with("V2") ? "" : "V2");
}

// The op's numbers from the `first` on, as a vector. `limits` are those of integers.
Value draw_run(LocalBuilder& b, Node& node, const Stream& stream, std::span<const Value> limits,
               Size first, Size count, const Dims& sizes, const Layout& layout) {
  const DataType type = node.output().type();
  const int64_t per_block = byte_size(type) == 8 ? 2 : 4;
  const Size block = b.floor_divide(first, per_block);
  const Size skipped = b.subtract(first, b.multiply(block, per_block));
  const bool is_truncated = node.op().find("Truncated") != std::string_view::npos;
  std::vector<Value> inputs = {
      b.vector({b.add(skipped, count)}), stream.key,
      advanced(b, stream.counter,
               b.multiply(block, is_truncated ? per_block * kBlocksForEachTruncatedNormal : 1)),
      stream.algorithm};
  inputs.insert(inputs.end(), limits.begin(), limits.end());
  const Value drawn = b.op(stateless_twin(node.op()), inputs, {{"dtype", attr::type(type)}});
  b.state_shape(drawn, sizes, layout);
  return b.slice(drawn, 1, 0, skipped, -1);
}

// Where the runs begin that make up this device's shard: `first` into each slice of dimension
// `last`.
Value starts_of_runs(OpPartitioner& n, const std::vector<Size>& shape, int last, Size first,
                     Size stride) {
  LocalBuilder& b = n.builder();
  Value starts = b.vector({first});
  for (int d = last - 1; d >= 0; --d) {
    const bool is_split = !n.split(n.result_tensor(), d).is_replicated();
    const Size begin = is_split ? n.begin(n.result_tensor(), d) : 0;
    const Size end = is_split ? b.add(begin, n.extent(n.result_tensor(), d)) : shape[d];
    const Value places = b.op("Range", {b.scalar(begin), b.scalar(end), b.scalar(1)});
    const Value offsets = b.op("Mul", {b.with_trailing(places, 1), b.scalar(stride)});
    starts = b.flatten(b.op("AddV2", {offsets, starts}));
    stride = b.multiply(stride, shape[d]);
  }
  return starts;
}

// A loop draws `count` numbers from each of `starts` on, and they come as the rows of a matrix.
Value draw_runs(OpPartitioner& n, const Stream& stream, std::span<const Value> limits, Value starts,
                Size count, int last) {
  LocalBuilder& b = n.builder();
  Partitioning& all = n.region().partitioning();
  const int result = n.result_tensor();
  const NewAttrs elements = {{"element_dtype", attr::type(n.node().output().type())}};
  // The devices must agree on the loop's condition, so each makes as many runs as the first has.
  Size most = 1;
  for (int d = 0; d < last; ++d) {
    const Split split = n.split(result, d);
    const Size size = b.global_size(n.sizes(result)[d]);
    most = b.multiply(most,
                      split.is_replicated() || split.is_owned() ? size : b.bound(size, split, 1));
  }
  const Size own = b.local_size(starts, 0);
  starts = b.pad(starts, 1, 0, 0, b.subtract(most, own));
  const Value runs = b.scalar(most, DataType::kInt32);
  const Value length = b.vector({count}, DataType::kInt32);
  const std::vector<Value> carried = {b.op("Greater", {runs, b.integer(0)}), b.integer(0),
                                      b.op("TensorListReserve", {length, runs}, elements)};
  std::vector<Value> invariant = {starts,     runs,           b.scalar(count),
                                  stream.key, stream.counter, stream.algorithm};
  invariant.insert(invariant.end(), limits.begin(), limits.end());
  std::vector<Value> operands = carried;
  operands.insert(operands.end(), invariant.begin(), invariant.end());

  Function& body = *all.local.module->add_function("draw_run");
  const std::vector<Value> args = mapped(
      operands, [&](Value operand) { return body.add_arg("arg", operand.type())->output(); });
  const Value number = args[1];
  const std::span<const Value> given = std::span(args).subspan(carried.size());
  LocalBuilder in(body.body(), all.facts.symbols(), {}, all.local);
  in.work_for(n.node());
  Dims run_sizes = n.sizes(result);
  std::fill_n(run_sizes.begin(), last, Dim(1));
  const Value run = draw_run(in, n.node(), {given[3], given[4], given[5]}, given.subspan(6),
                             Size(in.op("GatherV2", {given[0], number, in.integer(0)})),
                             Size(given[2]), run_sizes, n.layout(result));
  const Value next = in.op("AddV2", {number, in.integer(1)});
  body.add_result("next", in.op("Less", {next, given[1]}));
  body.add_result("next", next);
  body.add_result("next", in.op("TensorListSetItem", {args[2], number, run}));

  Node* loop = b.node(kLoopOp, operands,
                      {{"T", attr::types(types_of(carried))},
                       {"Tin", attr::types(types_of(invariant))},
                       {"body", attr::function({body.name()})}});
  if (all.options.states_costs) {
    double& iterations = all.local.iterations[loop] = 1;
    for (int d = 0; d < last; ++d) {
      iterations *= std::ceil(all.facts.symbols().estimate(n.sizes(result)[d]) /
                              n.mesh().num_shards(n.split(result, d).axes));
    }
  }
  const Value stacked = b.op("TensorListStack", {loop->output(2), length}, elements);
  b.state_shape(stacked, n.sizes(result), n.layout(result));
  return b.slice(stacked, 2, 0, 0, own);
}

}  // namespace

void draw_shard(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  Node& node = n.node();
  const int result = n.result_tensor();
  const Layout& layout = n.layout(result);
  const std::vector<Size> shape = n.elements(0);
  const int last = layout.is_replicated() ? -1 : layout.cuts().back().dimension;
  const bool is_one_run = std::ranges::all_of(std::span(n.sizes(result)).first(std::max(last, 0)),
                                              [](Dim d) { return d.is(1); });
  Size count = 1;
  Size row = 1;
  for (int d = 0; d < std::ssize(shape); ++d) {
    count = b.multiply(count, shape[d]);
    if (d > last) row = b.multiply(row, shape[d]);
  }
  std::vector<Size> own = shape;
  for (int d = 0; d <= last; ++d) n.region().define_size(n.sizes(result)[d], shape[d]);
  for (const Layout::Cut& cut : layout.cuts()) own[cut.dimension] = n.extent(result, cut.dimension);
  if (last >= 0) n.set_elements(0, own);
  // A stateless twin can be run again, for another micro-batch or for the backward pass.
  const bool has_copies = layout.split_axes() != n.mesh().splitting_axes().mask() ||
                          !n.region().partitioning().options.step.is_plain();
  const bool has_plain_rows = is_one_run && (last < 0 || !layout.at(last).is_owned());
  if (node.is_stateful() ? !is_seeded(node) && !has_copies && has_plain_rows : last < 0) {
    Node* local = n.run_kernel();
    if (!node.is_stateful()) return;
    name_source_of_draw(*local, node);
    note_order_of_shards(*local, layout, n.mesh());
    return;
  }

  const Size first = last < 0 ? 0 : b.multiply(n.begin(result, last), row);
  const Size length = last < 0 ? count : b.multiply(own[last], row);
  const Stream stream = stream_of(n, count);
  const bool has_limits = node.op().find("UniformInt") != std::string_view::npos;
  const std::span<const Value> limits = std::span(n.operands).last(has_limits ? 2 : 0);
  const Value drawn =
      is_one_run ? draw_run(b, node, stream, limits, first, length, n.sizes(result), layout)
                 : draw_runs(n, stream, limits,
                             starts_of_runs(n, shape, last, first, b.multiply(shape[last], row)),
                             length, last);
  n.results = {b.op("Reshape", {drawn, n.operands[0]})};
}

// The numbers that a row gets follow from its place and from how the kernel deals the batch out to
// its threads, but not from any logits. So zeros stand in for the other devices' rows.
void sample_rows(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const Size begin = n.begin(0, 0);
  const Size own = n.extent(0, 0);
  const Size after = b.subtract(b.global_size(n.sizes(0)[0]), b.add(begin, own));
  n.operands[0] = b.pad(n.operands[0], 2, 0, begin, after);
  n.results = {b.slice(n.run_kernel()->output(), 2, 0, begin, own)};
}

// A Session keeps one stream for a node, whichever signature runs it. To stay one node, the op must
// have the same inputs in each: so the little that they are made of is computed beside it.
void draw_once(OpPartitioner& n) {
  constexpr size_t kMostCopied = 32;
  bool is_one_node = n.region().is_entry();
  LocalRegion& region = n.region();
  absl::flat_hash_map<const Node*, Node*> copies;
  std::function<Value(Value)> beside = [&](Value value) -> Value {
    const Node& source = *value.node;
    if (is_function_arg(source))
      return region.local().args()[place_in(region.global().args(), source)]->output();
    if (const auto made = copies.find(&source); made != copies.end())
      return {made->second, value.index};
    // Each device's list holds only its shards, so what reads one cannot run on the first alone.
    if (source.is_stateful() || has_regions(source) || copies.size() >= kMostCopied ||
        region.partitioning().facts.any_is_handle(source.inputs())) {
      is_one_node = false;
      return region.get_replicated(value);
    }
    Node* copy = copies[&source] = region.local().body().add_copy(source, source.name());
    drop_stale_attrs(*copy);
    for (const Value input : source.inputs()) copy->add_input(beside(input));
    copy->set_attr(kSharedAttr, attr::string(source.name()));
    return {n.builder().once(copy->output()).node, value.index};
  };
  for (int i = 0; i < n.node().num_inputs() && region.is_entry(); ++i)
    n.operands[i] = beside(n.node().input(i));
  Node* local = n.run_kernel();
  name_source_of_draw(*local, n.node());
  if (region.is_entry()) local->set_attr(kSharedAttr, attr::string(n.node().name()));
  if (!is_one_node && is_seeded(n.node()))
    region.partitioning().seeded_ops().refuse_if_shared(n.node());
}

}  // namespace graphshard
