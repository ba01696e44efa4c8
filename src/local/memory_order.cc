#include "local/memory_order.h"

#include <numeric>

#include "analysis/compiled.h"
#include "local/idle_work.h"
#include "local/pacing.h"
#include "local/segment_graph.h"
#include "local/shapes.h"
#include "local/waves.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

bool is_binary(const Node& node) { return has_trait(node, kElementwise) && node.num_inputs() == 2; }

// Reaches some goals in turn, depth first, so that a tensor is made only when it is needed. In
// between it runs each node that is ready and frees as much as it takes.
class Ordering {
 public:
  Ordering(const SegmentGraph& graph, std::vector<int> goals)
      : graph_(graph),
        awaited_(mapped(graph.members, [](const auto& member) { return member.sources.size(); })),
        readers_(mapped(graph.buffers, [](const auto& buffer) { return buffer.readers.size(); })),
        has_run_(graph.members.size()) {
    candidates_.resize(graph.members.size());
    std::iota(candidates_.begin(), candidates_.end(), 0);
    run_cheap_nodes();
    std::ranges::stable_sort(goals, {}, [&](int goal) { return graph.members[goal].depth; });
    for (const int goal : goals) reach(goal);
  }

  const std::vector<int>& order() const { return order_; }
  double peak_bytes() const { return peak_bytes_; }

 private:
  void reach(int goal) {
    // Each node with the number of its sources that have been looked at.
    for (std::vector<std::pair<int, size_t>> path = {{goal, 0}}; !path.empty();) {
      const int node = path.back().first;
      if (has_run_[node]) {
        path.pop_back();
      } else if (awaited_[node] > 0) {
        path.emplace_back(graph_.members[node].sources[path.back().second++], 0);
      } else {
        run(node);
        run_cheap_nodes();
      }
    }
  }

  void run_cheap_nodes() {
    for (size_t next = 0; next < candidates_.size();) {
      const int node = candidates_[next++];
      if (!has_run_[node] && awaited_[node] == 0 && is_cheap(node)) run(node);
    }
    candidates_.clear();
  }

  // A small result, such as a bias's gradient, is worth the chance to free its operand sooner.
  bool is_cheap(int node) const {
    constexpr double kSmallShare = 1.0 / 16;
    const SegmentGraph::Member& own = graph_.members[node];
    double growth = 0;
    for (const int made : own.makes) growth += graph_.buffers[made].bytes;
    for (const int read : own.reads) {
      const SegmentGraph::Buffer& buffer = graph_.buffers[read];
      if (!buffer.leaves) growth -= buffer.bytes * (readers_[read] == 1 ? 1 : kSmallShare);
    }
    return !own.is_kernel || growth <= 0;
  }

  void run(int node) {
    const SegmentGraph::Member& own = graph_.members[node];
    has_run_[node] = true;
    order_.push_back(node);
    for (const int made : own.makes) live_bytes_ += graph_.buffers[made].bytes;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
    for (const int user : own.users) {
      if (--awaited_[user] == 0) candidates_.push_back(user);
    }
    for (const int made : own.makes) free_if_dead(made);
    for (const int read : own.reads) {
      const SegmentGraph::Numbers& readers = graph_.buffers[read].readers;
      if (--readers_[read] == 1)
        candidates_.insert(candidates_.end(), readers.begin(), readers.end());
      free_if_dead(read);
    }
  }

  void free_if_dead(int buffer) {
    if (readers_[buffer] == 0 && !graph_.buffers[buffer].leaves)
      live_bytes_ -= graph_.buffers[buffer].bytes;
  }

  const SegmentGraph& graph_;
  std::vector<size_t> awaited_;  // By node: its sources that have not run.
  std::vector<size_t> readers_;  // By buffer: its readers that have not run.
  std::vector<bool> has_run_;
  std::vector<int> candidates_;
  std::vector<int> order_;
  double live_bytes_ = 0;
  double peak_bytes_ = 0;
};

// The test spares most nodes the sort's allocation.
void put_deepest_first(SegmentGraph::Numbers& sources, const SegmentGraph& graph) {
  const auto depth = [&](int source) { return graph.members[source].depth; };
  if (!std::ranges::is_sorted(sources, std::greater(), depth))
    std::ranges::stable_sort(sources, std::greater(), depth);
}

// Going for the segment's results finishes one branch before the next begins. Going for each
// product and sum too makes a layer's gradients while its activations are at hand, which is better
// where one result needs them all, as a global norm does. Returns the most bytes that are live.
double order_segment(std::vector<Node*>& nodes, const ValueSizes& sizes) {
  SegmentGraph graph(nodes, sizes);
  graph.put_writes_after_readers(nodes);
  std::vector<int> results;
  std::vector<int> with_sums;
  for (int n = 0; n < std::ssize(nodes); ++n) {
    put_deepest_first(graph.members[n].sources, graph);
    if (graph.members[n].is_goal) results.push_back(n);
    if (graph.members[n].is_goal || has_trait(*nodes[n], kReduces)) with_sums.push_back(n);
  }
  const Ordering by_results(graph, results);
  const Ordering by_sums(graph, with_sums);
  const Ordering& best = by_sums.peak_bytes() < by_results.peak_bytes() ? by_sums : by_results;
  nodes = mapped(best.order(), [&](int n) { return nodes[n]; });
  return best.peak_bytes();
}

// Loops and conditionals that do not need each other run side by side on a CPU, as the two
// directions of a recurrent layer do. So what leads to one comes before what follows another.
void put_regions_side_by_side(std::vector<Node*>& nodes) {
  if (std::ranges::count_if(nodes, [](const Node* node) { return has_regions(*node); }) < 2) return;
  struct Levels {
    int own = 0;           // The most regions on a path to the node.
    int next = INT32_MAX;  // The least level of a region that it is or leads to.
    int reached = 0;       // The greatest level so far in the order.
  };
  absl::flat_hash_map<const Node*, Levels> levels;
  int reached = 0;
  for (const Node* node : nodes) {
    int level = 0;
    for_each_source(*node, [&](const Node& from) {
      if (const auto known = levels.find(&from); known != levels.end())
        level = std::max(level, known->second.own + (has_regions(from) ? 1 : 0));
    });
    reached = std::max(reached, level);
    levels[node] = {level, has_regions(*node) ? level : INT32_MAX, reached};
  }
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    int& next = levels.at(*node).next;
    for (const Use use : (*node)->uses()) next = std::min(next, value_or(levels, use.user).next);
  }
  std::ranges::stable_sort(nodes, {}, [&](const Node* node) {
    return std::min(levels.at(node).next, levels.at(node).reached);
  });
}

// Grappler would turn `(gradient * activation) * constant` into `gradient * (activation *
// constant)`, whose new node no fence holds back. Operands that lie close together stay free to be
// fused.
void pin_distant_operands(const std::vector<Node*>& nodes, const ValueSizes& sizes) {
  constexpr size_t kNear = 16;
  for (size_t n = 0; n < nodes.size(); ++n) {
    Node& node = *nodes[n];
    if (node.num_inputs() != 2 || node.uses().size() != 1 || sizes.of_results(node) < kLargeBytes)
      continue;
    const Node& user = *node.uses().begin()->user;
    const auto is_small = [&](Value input) {
      return input.node->is("Const") || sizes.of(input) <= kTinyBytes;
    };
    const auto is_distant = [&](Value input) {
      const auto near = std::span(nodes).subspan(n - std::min(n, kNear), std::min(n, kNear));
      return !is_small(input) && !is_one_of(input.node, near);
    };
    if (is_binary(node) && is_binary(user) && std::ranges::any_of(user.inputs(), is_small) &&
        std::ranges::any_of(node.inputs(), is_distant))
      node.set_attr(kPinnedAttr, attr::boolean(true));
  }
}

// On a CPU, an order costs some overlap. It pays only where tensors are large.
bool has_many_bytes(const LocalProgram& program, const std::vector<Step>& steps) {
  double total = 0;
  for (const Step& step : steps) {
    for (Node* node : step.nodes) {
      if (node->num_outputs() == 0) continue;
      const double bytes = program.bytes_of(node->output()).value_or(0);
      if (bytes >= kLargeBytes && !reads_variable(*node)) total += bytes;
      if (total > 2 * kFewestSpareBytes) return true;
    }
  }
  return false;
}

void order_region(LocalProgram& program, Function& region, bool has_gpus) {
  std::vector<Step>& steps = program.schedules.at(&region);
  const ValueSizes sizes(program, region);
  delay_idle_work(region, steps, sizes);
  double peak_bytes = 0;
  for (Step& step : steps) {
    if (!is_device_segment(step)) continue;
    peak_bytes = std::max(peak_bytes, order_segment(step.nodes, sizes));
    if (has_gpus) continue;
    put_regions_side_by_side(step.nodes);
    pin_distant_operands(step.nodes, sizes);
  }
  if (!has_gpus) allow_spare_bytes(region, peak_bytes);
}

bool is_foldable(Value value, const absl::flat_hash_set<const Node*>& foldable) {
  return value.node->is("Const") || foldable.contains(value.node);
}

// Grappler would move a constant factor or term into the op before, which then runs out of turn.
void pin_against_rewrites(Node& kernel, const absl::flat_hash_set<const Node*>& foldable) {
  const auto is_constant = [&](Value input) { return is_foldable(input, foldable); };
  if (!is_binary(kernel) || std::ranges::none_of(kernel.inputs(), is_constant)) return;
  for (const Value input : kernel.inputs()) {
    if (is_binary(*input.node)) input.node->set_attr(kPinnedAttr, attr::boolean(true));
  }
}

void chain_segment(const std::vector<Node*>& nodes, const ValueSizes& sizes) {
  // For each member, the latest kernel that it is or is known to come after, counted from 1.
  absl::flat_hash_map<const Node*, size_t> latest;
  absl::flat_hash_map<Value, std::vector<Node*>> shape_readers;
  absl::flat_hash_set<const Node*> foldable;  // Small results that may follow from constants.
  std::vector<Node*> kernels;
  for (Node* node : nodes) {
    size_t follows = 0;
    for_each_source(
        *node, [&](const Node& from) { follows = std::max(follows, value_or(latest, &from)); });
    // XLA orders what it compiles.
    const bool is_free = is_compiled(*node) || is_in_jit_scope(*node);
    if (!is_free && has_trait(*node, kReadsShape)) {
      for (const Value input : node->inputs()) {
        if (latest.contains(input.node) && sizes.of(input) > kTinyBytes)
          shape_readers[input].push_back(node);
      }
    } else if (!is_free && sizes.is_kernel(*node)) {
      if (follows < kernels.size()) node->add_control(kernels.back());
      pin_against_rewrites(*node, foldable);
      // A kernel cannot write over a tensor whose shape is still to be read.
      for (const Value input : node->inputs()) {
        for (Node* reader : std::exchange(shape_readers[input], {})) node->add_control(reader);
      }
      kernels.push_back(node);
      follows = kernels.size();
    }
    latest[node] = follows;
    const auto is_constant = [&](Value input) { return is_foldable(input, foldable); };
    if (has_trait(*node, kReadsShape) ||
        (!sizes.is_kernel(*node) && std::ranges::all_of(node->inputs(), is_constant)))
      foldable.insert(node);
  }
}

}  // namespace

void order_for_memory(LocalProgram& program, bool has_gpus) {
  const std::vector<Function*> regions = filtered(regions_in(program), [&](Function* region) {
    return has_gpus || has_many_bytes(program, program.schedules.at(region));
  });
  if (!regions.empty()) infer_local_shapes(program);
  for (Function* region : regions) order_region(program, *region, has_gpus);
}

void chain_kernels(LocalProgram& program) {
  for (Function* region : regions_in(program)) {
    const ValueSizes sizes(program, *region);
    for (const Step& step : program.schedules.at(region)) {
      if (is_device_segment(step)) chain_segment(step.nodes, sizes);
    }
  }
}

}  // namespace graphshard
