#include <map>

#include "local/host_work.h"
#include "local/replication.h"
#include "spmd/handlers.h"
#include "spmd/handlers/checkpoint_slices.h"
#include "support/wire.h"

namespace graphshard {
namespace {

// An index begins with three lengths of a byte each, and then its header, whose first field is the
// count of data files.
constexpr int kHeaderOffset = 3;

std::string header_for(size_t files) {
  return WireWriter().integer(1, static_cast<int64_t>(files)).take();
}

// A saver may write under a temporary prefix, and merge that into the one that it was given.
Value final_prefix(const Node& save) {
  for (const Node* node : save.graph().nodes()) {
    if (node->is("MergeV2Checkpoints"))
      return is_function_arg(*node->input(1).node) ? node->input(1) : Value();
  }
  return save.input(0);
}

// The operands are an index's path and a header. The index may be an empty file.
Node* compare_header(Builder& b, const std::vector<Value>& operands) {
  const Value index = b.op(
      "StringJoin", {b.op("ReadFile", {operands[0]}), b.string(std::string(kHeaderOffset, ' '))});
  const Value header =
      b.op("Substr", {index, b.integer(kHeaderOffset), b.op("StringLength", {operands[1]})});
  return b.cast(b.op("Equal", {header, operands[1]}), DataType::kInt64).node;
}

// Each operand of a conditional is a node in each branch, which costs start-up time. So on CPUs,
// many tensors go in as one.
Node* save_on_some_devices(OpPartitioner& n, Size turn, std::vector<Value> names,
                           const std::vector<Value>& tensors) {
  constexpr size_t kMostLoose = 8;
  LocalBuilder& outer = n.builder();
  const bool bundles = !turn.is(0) && tensors.size() > kMostLoose &&
                       n.region().partitioning().kernels.saves_from_optionals;
  if (bundles) names.push_back(outer.op("OptionalFromValue", tensors));
  if (!bundles) names.insert(names.end(), tensors.begin(), tensors.end());
  return run_on_some_devices(outer, turn, names, {}, [&](Builder& b, std::vector<Value> operands) {
    if (bundles) {
      const std::vector<Value> loose =
          b.node("OptionalGetValue", {operands.back()},
                 {{"output_types", attr::types(types_of(tensors))},
                  {"output_shapes", attr::shapes(std::vector<StaticShape>(tensors.size()))}})
              ->outputs();
      operands.pop_back();
      operands.insert(operands.end(), loose.begin(), loose.end());
    }
    return b.node("SaveV2", operands);
  });
}

// A checkpoint's data files have their count in their names. So a save with another count leaves
// the checkpoint that it replaces whole, up to the moment that the new index is written.
class FileCount {
 public:
  // For a SaveV2. The others of its region go into the same checkpoint.
  explicit FileCount(OpPartitioner& n)
      : n_(n), saved_(n.region().saved_files), prefix_(final_prefix(n.node())) {}

  // Whether this SaveV2 can be the one to vary the count.
  bool can_vary() const { return prefix_ && !saved_.header; }

  // 1 if the checkpoint to be replaced has the usual count, else 0. The first host looks for all,
  // as the others may see a shared folder later.
  Size is_taken() {
    LocalBuilder& b = n_.builder();
    saved_.header = b.string(header_for(saved_.count));
    const Value path =
        b.once("StringJoin", {n_.region().get_replicated(prefix_), b.string(".index")});
    Node* found = n_.in_order(b.once("MatchingFiles", {path}).node);
    const Size count(
        b.once("Size", {found->output()}, {{"out_type", attr::type(DataType::kInt64)}}));
    const Size turn = b.select(b.equal(count, 1), b.shard_index(n_.mesh().splitting_axes()), 1);
    Node* compared = n_.in_order(
        run_on_some_devices(b, turn, {path, saved_.header}, {DataType::kInt64}, compare_header));
    state_varying_axes(compared->output(), 0);  // The first device's answer stands for all.
    return Size(b.once("Identity", {compared->output()}));
  }

  // Adds to the usual count.
  void add(size_t files) {
    saved_.count += files;
    if (!saved_.header) return;
    const std::string header = header_for(saved_.count);
    saved_.header.node->set_attr("value", attr::tensor(encode_strings({}, {&header, 1})));
  }

 private:
  OpPartitioner& n_;
  SavedFiles& saved_;
  Value prefix_;  // Of the checkpoint, in the global program.
};

// Writes parts under other names, and merges them when all are complete. Until then, an earlier
// checkpoint of the same name is untouched; `FileCount` keeps it so during the merge.
class SliceSaver {
 public:
  explicit SliceSaver(OpPartitioner& n)
      : n_(n), b_(n.builder()), prefix_(n.region().get_replicated(n.node().input(0))), names_(n) {}

  void run() {
    constexpr int kFirstTensor = 3;
    const Node& node = n_.node();
    // By their stage and the axes that split them, since those decide which devices write.
    std::map<std::pair<int, uint32_t>, SliceList> sliced;
    std::vector<SliceList> gathered;
    double bytes = 0;
    for (const Listed& listed : listed_tensors(node, node.num_inputs() - kFirstTensor)) {
      const int tensor = kFirstTensor + listed.index;
      const Layout& layout = n_.layout(tensor);
      if (!is_on_host(tensor) && (layout.is_replicated() ||
                                  can_be_sliced(n_, tensor, node.input(tensor).type(), layout))) {
        sliced[{stage_of(tensor), layout.split_axes()}].push_back({tensor, listed, layout});
        continue;
      }
      if (gathered.empty() || bytes + n_.total_bytes(tensor) > kBatchBytes) {
        gathered.emplace_back();
        bytes = 0;
      }
      bytes += n_.total_bytes(tensor);
      gathered.back().push_back({tensor, listed, {}});
    }
    FileCount count(n_);
    SliceList pair;
    for (auto& [writers, list] : sliced) {
      if (count.can_vary() && pair.empty() && list.size() >= 2) {
        pair.assign(list.end() - 2, list.end());
        list.resize(list.size() - 2);
      }
      if (!list.empty()) write_slices(list, add_parts(list));
    }
    for (const SliceList& batch : gathered) write_gathered(batch);
    count.add(num_parts_);
    const Size written = pair.empty() ? num_parts_ : write_pair(pair, count);
    const Value numbers = b_.op("Range", {b_.scalar(0), b_.scalar(written), b_.scalar(1)});
    const Value parts = b_.once(part_names(numbers));
    n_.in_order(
        b_.once("MergeV2Checkpoints", {parts, prefix_}, {{"delete_old_dirs", attr::boolean(false)}})
            .node);
  }

 private:
  // As the operand of a GPU's function, it would be copied to that GPU.
  bool is_on_host(int tensor) const { return n_.node().input(tensor).node->has_attr(kOnHostAttr); }

  int stage_of(int tensor) const {
    const Node& read = *skip_identities(n_.node().input(tensor)).node;
    return read.num_inputs() == 0 ? StepPlan::kOpen : stage_of_variable(n_, read.input(0));
  }

  // All of a list's tensors are split by the same axes.
  static uint32_t split_axes(const SliceList& list) { return list[0].layout.split_axes(); }

  // The list takes a part for each shard. Returns the number of the first.
  int64_t add_parts(const SliceList& list) {
    const int64_t first = num_parts_;
    num_parts_ += n_.mesh().num_shards(AxisList::of_mask(split_axes(list)));
    return first;
  }

  Value part_names(Value numbers) {
    return b_.op("StringJoin", {prefix_, b_.string("_part-"), b_.op("AsString", {numbers})});
  }

  std::vector<Value> operands_for(const SliceList& list, int64_t first_part) {
    const Size part = b_.add(first_part, b_.shard_index(AxisList::of_mask(split_axes(list))));
    return names_.operands(part_names(b_.scalar(part)), list);
  }

  // Of the devices that hold a slice, the first writes it, if `skipped` is 0.
  void write_slices(const SliceList& list, int64_t first_part, Size skipped = 0) {
    const std::vector<Value> names = operands_for(list, first_part);
    const std::vector<Value> tensors =
        mapped(list, [&](const auto& item) { return n_.region().operand(n_.node(), item.tensor); });
    const uint32_t other_axes = n_.mesh().splitting_axes().mask() & ~split_axes(list);
    const Size turn = b_.add(b_.shard_index(AxisList::of_mask(other_axes)), skipped);
    n_.in_order(save_on_some_devices(n_, turn, names, tensors));
  }

  // Two tensors share their files as a rule, and part where the usual count is taken. Returns the
  // count of all parts that are written.
  Size write_pair(const SliceList& pair, FileCount& count) {
    const int64_t usual = add_parts(pair);
    const int64_t extra = add_parts(pair);
    count.add(extra - usual);
    const Size is_taken = count.is_taken();
    const Size is_free = b_.subtract(1, is_taken);
    write_slices(pair, usual, is_taken);
    write_slices({pair[0]}, usual, is_free);
    write_slices({pair[1]}, extra, is_free);
    return b_.subtract(num_parts_, b_.multiply(is_free, extra - usual));
  }

  // A batch is not gathered until the one before is written.
  void write_gathered(const SliceList& batch) {
    std::vector<Value> operands = operands_for(batch, add_parts(batch));
    for (const SlicedTensor& item : batch) {
      const Value tensor = n_.region().operand(n_.node(), item.tensor);
      if (is_on_host(item.tensor)) {
        operands.push_back(tensor);
        continue;
      }
      const Value shard = n_.in_order(b_.node("Identity", {tensor}))->output();
      operands.push_back(reshard(b_, {shard, n_.layout(item.tensor)}, n_.sizes(item.tensor), {},
                                 n_.total_bytes(item.tensor)));
    }
    n_.in_order(b_.once("SaveV2", operands).node);
  }

  OpPartitioner& n_;
  LocalBuilder& b_;
  Value prefix_;
  SliceNames names_;
  int64_t num_parts_ = 0;
};

}  // namespace

void save_checkpoint(OpPartitioner& n) { SliceSaver(n).run(); }

}  // namespace graphshard
