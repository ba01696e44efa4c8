#include <numeric>

#include "ir/traversal.h"
#include "local/host_steps.h"
#include "local/replication.h"
#include "local/schedule.h"
#include "spmd/handlers.h"
#include "spmd/handlers/checkpoint_slices.h"

namespace graphshard {
namespace {

// To read a slice of a tensor that was saved in one piece, TensorFlow reads all of it. So one
// device reads for all of its process, and they cut their shards from that. GPUs do both on their
// host, and get only the shards.
class Restorer {
 public:
  explicit Restorer(OpPartitioner& n)
      : n_(n),
        b_(n.builder()),
        feeds_gpus_(n.region().partitioning().target.has_gpus && is_worth_sharing(n)),
        readers_(choose_readers(n)),
        names_(n, [this](Dim size, Split split) { return span_read(size, split); }) {
    std::vector<int64_t> turns(readers_.size());
    for (int device = 0; device < std::ssize(turns); ++device)
      turns[device] = readers_[device] == device ? 0 : 1;
    num_readers_ = std::ranges::count(turns, 0);
    const Partitioning& all = n.region().partitioning();
    const bool has_distant_stages =
        all.options.step.has_stages() && all.target.hosts.front() != all.target.hosts.back();
    reads_once_ = num_readers_ == 1 && (!has_distant_stages || all.facts.runs_once(n.node()));
    if (!reads_once_) turn_ = b_.per_shard(n.mesh().splitting_axes(), turns);
  }

  void run() {
    n_.results.resize(n_.node().num_outputs());
    SliceList batch;
    double bytes = 0;
    const std::vector<int> stages = stages_of_results();
    const auto stage = [&](const Listed& listed) { return stages[listed.index]; };
    auto all = listed_tensors(n_.node(), n_.results.size());
    std::ranges::stable_sort(all, {}, stage);
    for (const Listed& listed : all) {
      const int tensor = n_.result_tensor(listed.index);
      const Layout& layout = n_.layout(tensor);
      // On CPUs, a replicated variable goes on in the memory that it was read into.
      const bool is_passing = feeds_gpus_ || !layout.is_replicated();
      const bool is_full = is_passing && bytes > 0 && bytes + n_.total_bytes(tensor) > kBatchBytes;
      if (is_full || (!batch.empty() && stage(batch.back().listed) != stage(listed))) {
        read(std::exchange(batch, {}));
        bytes = 0;
      }
      if (is_passing) bytes += n_.total_bytes(tensor);
      const bool is_sliced = can_be_sliced(n_, tensor, type_of(listed), layout);
      batch.push_back({tensor, listed, is_sliced ? layout : Layout()});
    }
    read(batch);
  }

 private:
  // Each stage reads its own variables.
  std::vector<int> stages_of_results() const {
    std::vector<int> stages(n_.results.size(), StepPlan::kOpen);
    for (Use use : data_uses(n_.node())) {
      const int result = use.value().index;
      while (is_identity(*use.user) && !use.user->uses().empty()) use = use.user->uses()[0];
      if (use.user->num_inputs() > 0)
        stages[result] = std::max(stages[result], stage_of_variable(n_, use.user->input(0)));
    }
    return stages;
  }

  // A little is sooner read again than passed on.
  static bool is_worth_sharing(OpPartitioner& n) {
    constexpr double kMostReadAgainForGpus = 1 << 20;
    double bytes = 0;
    for (int r = 0; r < n.node().num_outputs(); ++r) bytes += n.total_bytes(n.result_tensor(r));
    return bytes * n.mesh().num_devices() >
           (n.region().partitioning().target.has_gpus ? kMostReadAgainForGpus : kBatchBytes);
  }

  static std::vector<int64_t> choose_readers(OpPartitioner& n) {
    const Partitioning& all = n.region().partitioning();
    std::vector<int64_t> readers(n.mesh().num_devices());
    if (all.facts.runs_once(n.node())) return readers;
    std::iota(readers.begin(), readers.end(), 0);
    if (!is_worth_sharing(n)) return readers;
    absl::flat_hash_map<std::string_view, int64_t> firsts;
    // Each stage goes by the first one's hosts.
    const AxisList within_stage = n.mesh().splitting_axes();
    for (int64_t& reader : readers) {
      const int device = all.target.mesh.neighbour(0, within_stage, static_cast<int>(reader));
      reader = firsts.try_emplace(all.target.hosts[device], reader).first->second;
    }
    return readers;
  }

  bool is_shared() const { return num_readers_ < std::ssize(readers_); }
  DataType type_of(const Listed& listed) const { return n_.node().output(listed.index).type(); }

  // The first of the shards that this device's reader reads, and the one after the last.
  std::pair<Size, Size> shards_read(AxisList axes) {
    const auto [entry, is_new] = shards_read_.try_emplace(axes.key());
    if (!is_new) return entry->second;
    std::vector<int64_t> firsts(readers_.size(), INT64_MAX);
    std::vector<int64_t> ends(readers_.size(), 0);
    for (int device = 0; device < std::ssize(readers_); ++device) {
      const int64_t shard = n_.mesh().shard_of(device, axes);
      firsts[readers_[device]] = std::min(firsts[readers_[device]], shard);
      ends[readers_[device]] = std::max(ends[readers_[device]], shard + 1);
    }
    for (size_t device = 0; device < readers_.size(); ++device) {
      firsts[device] = firsts[readers_[device]];
      ends[device] = ends[readers_[device]];
    }
    const AxisList all_axes = n_.mesh().splitting_axes();
    return entry->second = {b_.per_shard(all_axes, firsts), b_.per_shard(all_axes, ends)};
  }

  SliceNames::Span span_read(Dim size, Split split) {
    if (!is_shared()) return {b_.begin(size, split), b_.extent(size, split)};
    const auto [first, end] = shards_read(split.axes);
    const Size begin = b_.bound(size.scale, split, first);
    return {begin, b_.subtract(b_.bound(size.scale, split, end), begin)};
  }

  void read(const SliceList& batch) {
    const auto types = mapped(batch, [&](const auto& item) { return type_of(item.listed); });
    const auto restore_all = [&](Builder& b, const std::vector<Value>& operands) {
      return b.node("RestoreV2", operands, {{"dtypes", attr::types(types)}});
    };
    Node* reading = n_.in_order(
        run_on_some_devices(b_, turn_, names_.operands(n_.operands[0], batch), types, restore_all));
    if (reads_once_) b_.once(reading->output());
    // Readers of the same slice get the same, and what the other devices give is not used.
    std::vector<int64_t> varying;
    for (const SlicedTensor& item : batch) varying.push_back(item.layout.split_axes());
    if (!reads_once_) state_varying_axes(*reading, std::move(varying));
    for (Node* cutting : std::exchange(cuttings_, {})) reading->add_control(cutting);
    for (int i = 0; i < std::ssize(batch); ++i) {
      const auto& [tensor, listed, layout] = batch[i];
      const Value held = turn_.is(0) ? reading->output(i) : from_reader(reading->output(i));
      const Layout& goal = n_.layout(tensor);
      Value shard = held;
      if (layout != goal) {
        shard = reshard(b_, {held, {}}, n_.sizes(tensor), goal, n_.total_bytes(tensor));
      } else if (is_shared() && !layout.is_replicated()) {
        shard = own_part(held, batch[i]);
      }
      if (shard != held) cuttings_.push_back(shard.node);
      n_.results[listed.index] = shard;
    }
    if (feeds_gpus_) send_to_gpus(batch, *reading);
  }

  // The next batch is read when all of this one has left the hosts.
  void send_to_gpus(const SliceList& batch, Node& reading) {
    std::vector<Node*> made = std::exchange(cuttings_, {});
    std::vector<Node*> awaited = made;
    made.push_back(&reading);
    keep_on_host(std::move(made));
    for (const SlicedTensor& item : batch) {
      Value& shard = n_.results[item.listed.index];
      if (!are_for_devices_[item.listed.index]) continue;
      shard = b_.op("Identity", {shard});
      shard.node->set_attr(kFromHostAttr, attr::boolean(true));
      awaited.push_back(shard.node);
    }
    n_.in_order(b_.after(awaited))->set_attr(kOnceAttr, attr::boolean(true));
  }

  // With the names and the bounds that were worked out for them.
  void keep_on_host(std::vector<Node*> nodes) const {
    reached_from(std::move(nodes), [&](Node& node, const auto& reach) {
      if (node.id() < first_id_ || !is_in_a_step(node)) return;
      if (step_kind(node) == Step::Kind::kSegment)
        node.set_attr(kHostStepAttr, attr::boolean(true));
      for (const Value input : node.inputs()) reach(*input.node);
    });
  }

  // By result. What only ops that run once take, such as a table's keys, stays on the host.
  static std::vector<bool> results_for_devices(OpPartitioner& n) {
    std::vector<bool> are_taken(n.node().num_outputs());
    for (const Use use : n.node().uses()) {
      if (!use.is_control() && !n.region().partitioning().facts.runs_once(*use.user))
        are_taken[use.value().index] = use.value().type() != DataType::kString;
    }
    return are_taken;
  }

  Value from_reader(Value tensor) {
    Node& permute = *b_.collective(kPermuteOp, {tensor}, n_.mesh().splitting_axes(), 0, {}).node;
    // The list is as long as the mesh, so all share one.
    sources_.present() ? permute.set_attr("sources", sources_)
                       : permute.set_attr("sources", attr::integers(readers_));
    sources_ = permute.attr("sources");
    return permute.output();
  }

  Value own_part(Value held, const SlicedTensor& item) {
    auto& [begin, length] = own_parts_[names_.kind_of(item)];
    if (!begin) {
      std::vector<Size> begins(n_.rank(item.tensor), 0);
      std::vector<Size> lengths(begins.size(), -1);
      for (const auto& [d, split] : item.layout.cuts()) {
        const Dim size = n_.sizes(item.tensor)[d];
        const Size own = b_.begin(size, split);
        begins[d] = b_.subtract(own, span_read(size, split).begin);
        lengths[d] = b_.extent(size, split);
      }
      begin = b_.vector(begins);
      length = b_.vector(lengths);
    }
    const Value part = b_.op("Slice", {held, begin, length});
    state_varying_axes(part, item.layout.split_axes());
    return part;
  }

  OpPartitioner& n_;
  LocalBuilder& b_;
  size_t first_id_ = b_.graph().id_limit();
  std::vector<bool> are_for_devices_ = results_for_devices(n_);
  bool feeds_gpus_;
  std::vector<int64_t> readers_;  // For each device, the one that reads for it.
  SliceNames names_;
  int64_t num_readers_;
  bool reads_once_;  // On the first host, for all.
  Size turn_;        // 0 on a device that reads.
  AttrValue sources_;
  absl::flat_hash_map<uint32_t, std::pair<Size, Size>> shards_read_;  // By axes.
  absl::flat_hash_map<size_t, std::pair<Value, Value>> own_parts_;    // By kind.
  std::vector<Node*> cuttings_;  // What must end before the next batch is read.
};

}  // namespace

void restore_checkpoint(OpPartitioner& n) { Restorer(n).run(); }

}  // namespace graphshard
