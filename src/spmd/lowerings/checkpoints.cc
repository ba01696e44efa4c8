// The model's own saver is partitioned like the rest of it, so its checkpoints keep their keys.
// Each device reads and writes just its slices.
#include <map>

#include "ir/diagnostics.h"
#include "spmd/lowerings.h"
#include "support/text.h"

namespace graphshard {
namespace {

// One tensor of a checkpoint op: its key, and which slice of that key it is ("" for all of it).
struct Listed {
  int index;
  std::string_view key;
  std::string_view slice;
};

std::vector<Listed> listed_tensors(const Node& node, size_t count) {
  const auto strings = [&](int operand) {
    const TensorView tensor = node.input(operand).node->attr("value").tensor();
    if (tensor.shape().num_elements() != static_cast<int64_t>(count))
      fail_at(node, "it needs a key for each tensor");
    return tensor.strings();
  };
  const std::vector<std::string_view> keys = strings(1);
  const std::vector<std::string_view> slices = strings(2);
  std::vector<Listed> listed;
  for (size_t i = 0; i < count; ++i) listed.push_back({static_cast<int>(i), keys[i], slices[i]});
  return listed;
}

// TensorFlow cannot slice tensors of the other types in a checkpoint, nor name an empty slice.
bool can_be_sliced(NodeLowering& n, int tensor, DataType type, const Layout& layout) {
  constexpr std::array kTypes = {DataType::kFloat, DataType::kDouble, DataType::kBfloat16,
                                 DataType::kInt8,  DataType::kUint8,  DataType::kInt32,
                                 DataType::kInt64, DataType::kBool,   DataType::kComplex64};
  const auto may_be_empty = [&](const Layout::Cut& cut) {
    return n.builder().may_be_shorter(n.sizes(tensor)[cut.dimension], cut.split, 1);
  };
  return std::find(kTypes.begin(), kTypes.end(), type) != kTypes.end() &&
         n.facts(tensor).static_shape().num_elements() > 0 &&
         std::none_of(layout.cuts().begin(), layout.cuts().end(), may_be_empty);
}

// "8 8 0,8:2,2": the key's shape, then a start and a length for each dimension. A partitioned
// variable is such a slice already, and its shards are slices of that.
std::string slice_of_device(NodeLowering& n, int tensor, const Listed& listed, const Layout& layout,
                            int device) {
  if (layout.is_whole()) return std::string(listed.slice);
  std::vector<int64_t> shape;
  for (const Dim size : n.sizes(tensor)) shape.push_back(size.scale);
  const ShardBox box = shard_box(shape, layout, n.mesh(), device);
  const size_t last_space = listed.slice.rfind(' ');
  const std::vector<std::string_view> spans = split(listed.slice.substr(last_space + 1), ':');
  std::string text(listed.slice.substr(0, last_space + 1));
  std::vector<std::string> own;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (listed.slice.empty()) text += fmt::format("{} ", shape[d]);
    const int64_t offset =
        d < spans.size() ? parse_integer(split(spans[d], ',')[0]).value_or(0) : 0;
    own.push_back(fmt::format("{},{}", offset + box.begin[d], box.size[d]));
  }
  return text + join(own, ":");
}

// The tensors of one checkpoint op of the local program.
class SliceList {
 public:
  void add(int tensor, const Listed& listed, const Layout& layout) {
    items_.push_back({tensor, listed, layout});
    axes_ |= layout.split_axes();
  }

  Value keys(LocalBuilder& b) const {
    std::vector<std::string> all;
    for (const Item& item : items_) all.emplace_back(item.listed.key);
    return b.strings(all);
  }

  Value slices(NodeLowering& n) const {
    LocalBuilder& b = n.builder();
    const AxisList axes = AxisList::of_mask(axes_);
    const int shards = n.mesh().num_shards(axes);
    std::vector<std::string> table(shards * items_.size());
    // Layers repeat, so most tensors are cut as an earlier one was.
    std::vector<size_t> distinct;
    for (size_t i = 0; i < items_.size(); ++i) {
      const Item& item = items_[i];
      const auto twin = std::find_if(distinct.begin(), distinct.end(), [&](size_t other) {
        return items_[other].layout == item.layout &&
               items_[other].listed.slice == item.listed.slice &&
               n.sizes(items_[other].tensor) == n.sizes(item.tensor);
      });
      for (int shard = 0; shard < shards; ++shard) {
        const size_t row = shard * items_.size();
        table[row + i] = twin != distinct.end()
                             ? table[row + *twin]
                             : slice_of_device(n, item.tensor, item.listed, item.layout,
                                               n.mesh().neighbour(0, axes, shard));
      }
      constexpr size_t kRemembered = 32;
      if (twin == distinct.end() && distinct.size() < kRemembered) distinct.push_back(i);
    }
    if (shards == 1) return b.strings(table);
    return b.op("GatherV2", {b.constant(encode_strings({shards, std::ssize(items_)}, table)),
                             b.shard_index(axes).value, b.integer(0)});
  }

 private:
  struct Item {
    int tensor;
    Listed listed;
    Layout layout;
  };
  std::vector<Item> items_;
  uint32_t axes_ = 0;
};

void restore(NodeLowering& n) {
  LocalBuilder& b = n.builder();
  Node& node = n.node();
  SliceList list;
  std::vector<DataType> types;
  for (const Listed& listed : listed_tensors(node, node.num_outputs())) {
    const int tensor = n.result_tensor(listed.index);
    types.push_back(node.output(listed.index).type());
    const Layout& wanted = n.region().partitioning().layouts.of(node.output(listed.index));
    if (can_be_sliced(n, tensor, types.back(), wanted)) n.set_layout(tensor, wanted);
    list.add(tensor, listed, n.layout(tensor));
  }
  n.operands[2] = list.slices(n);
  n.operands[1] = list.keys(b);
  n.run_kernel();
}

// Runs SaveV2 on the devices that stand first along `other_axes`: a slice must be written once.
Node* save_from_one_copy(LocalBuilder& b, const std::vector<Value>& operands, AxisList other_axes) {
  if (other_axes.empty()) return b.node("SaveV2", operands);
  std::vector<FunctionRef> branches;
  for (const bool saves : {true, false}) {
    Function* branch = b.graph().module().add_function(saves ? "save" : "skip_save");
    std::vector<Value> args;
    for (const Value operand : operands)
      args.push_back(branch->add_arg("operand", operand.type())->output());
    Builder inner(branch->body());
    if (saves) branch->add_control_result(inner.node("SaveV2", args));
    branch->add_result("done", inner.integer(0));
    branches.push_back({branch->name()});
  }
  std::vector<Value> inputs = {b.scalar(b.shard_index(other_axes), DataType::kInt32)};
  inputs.insert(inputs.end(), operands.begin(), operands.end());
  return b.node(
      "Case", inputs,
      {{"branches", attr::functions(branches)}, {"Tout", attr::types({DataType::kInt32})}});
}

void save(NodeLowering& n) {
  constexpr int kFirstTensor = 3;
  LocalBuilder& b = n.builder();
  const Node& node = n.node();
  // By the axes that split them, since those decide which devices write.
  std::map<uint32_t, std::pair<SliceList, std::vector<Value>>> groups;
  for (const Listed& listed : listed_tensors(node, node.num_inputs() - kFirstTensor)) {
    const int tensor = kFirstTensor + listed.index;
    Layout layout = n.region().layout_of(node.input(tensor)).without_partial();
    if (!can_be_sliced(n, tensor, node.input(tensor).type(), layout)) layout = {};
    auto& [list, values] = groups[layout.split_axes()];
    list.add(tensor, listed, layout);
    values.push_back(n.region().get(node.input(tensor), layout));
  }
  const Value prefix = n.region().get_whole(node.input(0));
  const bool is_one_file = groups.size() == 1 && groups.begin()->first == 0;
  std::vector<std::string> all_endings;
  for (const auto& [mask, group] : groups) {
    const AxisList axes = AxisList::of_mask(mask);
    std::vector<std::string> endings;
    for (int shard = 0; shard < n.mesh().num_shards(axes); ++shard)
      endings.push_back(fmt::format("_shard-{}-{}", mask, shard));
    all_endings.insert(all_endings.end(), endings.begin(), endings.end());
    const Value ending =
        b.op("GatherV2", {b.strings(endings), b.scalar(b.shard_index(axes)), b.integer(0)});
    std::vector<Value> operands = {is_one_file ? prefix : b.op("StringJoin", {prefix, ending}),
                                   group.first.keys(b), group.first.slices(n)};
    operands.insert(operands.end(), group.second.begin(), group.second.end());
    n.in_order(save_from_one_copy(b, operands,
                                  AxisList::of_mask(n.mesh().splitting_axes().mask() & ~mask)));
  }
  if (is_one_file) return;
  const Value parts = b.op("StringJoin", {prefix, b.strings(all_endings)});
  n.in_order(
      b.once("MergeV2Checkpoints", {parts, prefix}, {{"delete_old_dirs", attr::boolean(false)}})
          .node);
}

}  // namespace

LoweringTable checkpoint_lowerings() { return {{"restore", restore}, {"save", save}}; }

}  // namespace graphshard
