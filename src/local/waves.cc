#include "local/waves.h"

#include "analysis/compiled.h"
#include "local/segment_graph.h"

namespace graphshard {
namespace {

constexpr std::string_view kSpareBytesAttr = "_spare_bytes";

// What a kernel may take while it runs, roughly: a convolution lays out patches, a product
// transposes, and a write copies a variable that is still being read.
double scratch_bytes(const Node& node, const ValueSizes& sizes) {
  constexpr double kTypicalTaps = 9;
  const OpTraits& traits = traits_of(node);
  if (traits.work == Work::kConvolution) return kTypicalTaps * sizes.largest_operand(node);
  const bool copies = traits.work == Work::kProduct || traits.effect == Effect::kWritesVariables;
  return copies ? sizes.largest_operand(node) : 0;
}

// For one node after another.
struct Usage {
  double before = 0;  // Live bytes.
  double made = 0;
};

std::vector<Usage> usage_in_order(const SegmentGraph& graph) {
  std::vector<Usage> usage(graph.members.size());
  double live = 0;
  for (int n = 0; n < std::ssize(usage); ++n) {
    const SegmentGraph::Member& own = graph.members[n];
    usage[n].before = live;
    for (const int made : own.makes) {
      const SegmentGraph::Buffer& buffer = graph.buffers[made];
      usage[n].made += buffer.bytes;
      if (buffer.leaves || !buffer.readers.empty()) live += buffer.bytes;
    }
    for (const int read : own.reads) {
      const SegmentGraph::Buffer& buffer = graph.buffers[read];
      if (!buffer.leaves && buffer.readers.back() == n) live -= buffer.bytes;
    }
  }
  return usage;
}

// Is told the large nodes in their order, and where waves begin.
class FenceMaker {
 public:
  FenceMaker(std::span<Node* const> nodes, const SegmentGraph& graph)
      : nodes_(nodes), graph_(graph), latest_(nodes.size(), -1), is_followed_(nodes.size()) {}

  void begin_wave(int n) {
    std::erase_if(wave_, [&](int member) { return is_followed_[member]; });
    last_wave_ = std::exchange(wave_, {});
    fences_.push_back({mapped(last_wave_, [&](int member) { return nodes_[member]; }), {}});
    start_ = n;
  }

  void add(int n, bool is_large) {
    for (const int source : graph_.members[n].sources) {
      latest_[n] = std::max(latest_[n], latest_[source]);
      if (is_large && latest_[source] >= start_) is_followed_[latest_[source]] = true;
    }
    if (!is_large) return;
    const bool waits_anyway =
        latest_[n] >= start_ || (last_wave_.size() == 1 && latest_[n] == last_wave_[0]);
    if (!waits_anyway && !fences_.empty()) fences_.back().waiting.push_back(nodes_[n]);
    wave_.push_back(latest_[n] = n);
  }

  bool is_wave_empty() const { return wave_.empty(); }
  std::vector<Fence> take() { return std::move(fences_); }

 private:
  std::span<Node* const> nodes_;
  const SegmentGraph& graph_;
  std::vector<int> latest_;        // By node: the last large one that it is or needs.
  std::vector<bool> is_followed_;  // By a large node of its own wave.
  int start_ = 0;
  std::vector<int> wave_;
  std::vector<int> last_wave_;  // Those of its nodes that no other follows.
  std::vector<Fence> fences_;
};

}  // namespace

void allow_spare_bytes(Function& region, double peak_bytes) {
  constexpr double kShare = 1.0 / 32;
  constexpr double kMost = 1e18;
  const double bytes = std::clamp(peak_bytes * kShare, kFewestSpareBytes, kMost);
  region.set_attr(kSpareBytesAttr, attr::integer(static_cast<int64_t>(bytes)));
}

bool runs_in_waves(Function& region) { return region.attr(kSpareBytesAttr).present(); }

std::vector<Fence> find_fences(std::span<Node* const> nodes, const ValueSizes& sizes) {
  // A fence would cut what XLA compiles, which has an order of its own.
  const auto is_xlas = [](const Node* node) {
    return is_compiled(*node) || is_in_jit_scope(*node);
  };
  if (std::ranges::any_of(nodes, is_xlas)) return {};
  const SegmentGraph graph(nodes, sizes);
  const std::vector<Usage> usage = usage_in_order(graph);
  double limit = 0;
  for (const Usage& each : usage) limit = std::max(limit, each.before + each.made);
  limit += static_cast<double>(nodes[0]->graph().function()->attr(kSpareBytesAttr).integer());
  FenceMaker maker(nodes, graph);
  double most = 0;  // That the wave takes, if it frees nothing before its end.
  for (int n = 0; n < std::ssize(nodes); ++n) {
    Node& node = *nodes[n];
    const bool is_large = graph.members[n].is_kernel && !has_regions(node) &&
                          std::max(sizes.largest_operand(node), usage[n].made) >= kLargeBytes;
    const double taken = usage[n].made + (is_large ? scratch_bytes(node, sizes) : 0);
    if (is_large && most + taken > limit && !maker.is_wave_empty()) {
      maker.begin_wave(n);
      most = usage[n].before;
    }
    most += taken;
    maker.add(n, is_large);
  }
  return maker.take();
}

}  // namespace graphshard
