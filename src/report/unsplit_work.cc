#include "report/unsplit_work.h"

#include "ops/traits.h"
#include "report/tensor_table.h"
#include "sharding/op_work.h"
#include "support/text.h"

namespace graphshard {
namespace {

std::string text_of(const LayoutSource& source) {
  using enum LayoutSource::Kind;
  if (source.kind == kRule) return fmt::format(", by the layout '{}'", source.text);
  if (source.kind == kModel) return fmt::format(", as the model states at '{}'", source.text);
  if (source.kind == kBatch) return ", with the batch";
  return source.kind == kSearch ? ", by the search" : ", with the sharded state";
}

class Explainer {
 public:
  Explainer(const Layouts& layouts, const ShardedProgram& sharded)
      : layouts_(layouts), sharded_(sharded) {
    if (sharded.replicated_ops.empty()) return;
    for (const Layouts::Cause& cause : layouts.causes()) causes_[cause.slot].push_back(&cause);
  }

  ShardSummary::WholeOp explain(const ReplicatedOp& op) const {
    const Value operand = op.node->input(op.operand);
    const Layout& layout = *sharded_.layout_of(operand);
    const Layout::Cut cut = layout.cuts().empty() ? Layout::Cut() : layout.cuts()[0];
    const int axis = cut.split.axes.empty() ? 0 : cut.split.axes[cut.split.axes.size() - 1];
    const std::string along = (sharded_.mesh.time_axis().mask() >> axis & 1U) != 0
                                  ? "into micro-batches"
                                  : fmt::format("along '{}'", sharded_.mesh.axes()[axis].name);
    return {std::string(op.origin.node),
            std::string(op.op),
            op.reason,
            static_cast<int64_t>(std::min(op.gathered_bytes, 1e18)),
            fmt::format("dimension {} of its input {} is split {}{}", cut.dimension, op.operand,
                        along, source_text(layouts_.slot_of(operand), axis)),
            remedy_for(*op.node, op.operand, cut.dimension)};
  }

 private:
  std::string source_text(uint32_t slot, int axis) const {
    for (size_t steps = 0; steps < causes_.size() && causes_.contains(slot); ++steps) {
      const auto& own = causes_.at(slot);
      const auto found =
          std::ranges::find_if(own, [&](const auto* c) { return (c->axes >> axis & 1U) != 0; });
      if (found == own.end()) break;
      if ((*found)->source.kind != LayoutSource::Kind::kNeighbour) return text_of((*found)->source);
      slot = (*found)->neighbour;
    }
    return "";
  }

  std::string remedy_for(Node& node, int operand, int dimension) const {
    const Rule& rule = facts_.rule(node);
    if (facts_.runs_once(node))
      return "it must run once, so give it less, or use its result outside the model";
    const auto lacks_rank = [&](Value input) { return !facts_.of(input).has_rank; };
    if (rule.why_replicated.find("run time") != std::string_view::npos ||
        std::ranges::any_of(node.inputs(), lacks_rank))
      return "pin the inputs' shapes with --input-shape, or make what it lacks a constant";
    std::vector<std::string> others;
    for (int d = 0; d < facts_.of(node.input(operand)).rank(); ++d) {
      if (d != dimension && rule.factor_of(operand, d) != kWhole)
        others.push_back(std::to_string(d));
    }
    if (!others.empty())
      return fmt::format("have the layouts split dimension {} of that input instead",
                         join(others, " or "));
    return "express it with ops that `graphshard ops` lists, or let --auto weigh the gather "
           "against other plans";
  }

  const Layouts& layouts_;
  const ShardedProgram& sharded_;
  const ProgramFacts& facts_ = sharded_.facts;
  absl::flat_hash_map<uint32_t, absl::InlinedVector<const Layouts::Cause*, 1>> causes_;
};

struct WorkShares {
  double operations = 0;
  double split_operations = 0;
  bool splits_any = false;
  bool has_unranked_input = false;
  const Node* opaque = nullptr;
};

WorkShares measure(const ShardedProgram& sharded) {
  ProgramFacts& facts = sharded.facts;
  const uint32_t in_space = ~sharded.mesh.time_axis().mask();
  WorkShares shares;
  facts.walk_nodes(filtered(sharded.entries, &Entry::is_signature), [&](Node& node,
                                                                        Node* /*owner*/) {
    const OpSplit& split = sharded.split_of(node);
    const bool is_split =
        split.assignment != nullptr && (axes_in(*split.assignment) & in_space) != 0;
    shares.splits_any |= is_split;
    if (is_function_arg(node)) shares.has_unranked_input |= !facts.of(node.output()).has_rank;
    const OpTraits& traits = traits_of(node);
    if ((traits.flags & kHoldsModel) != 0) shares.opaque = &node;
    if (traits.work != Work::kProduct && traits.work != Work::kConvolution) return;
    const double operations =
        work_of(facts, node, Assignment(facts.rule(node).factors.size()), sharded.mesh).operations;
    shares.operations += operations;
    shares.split_operations += is_split ? operations : 0;
  });
  return shares;
}

std::string why_unsplit(const WorkShares& shares, const Mesh& mesh, const ShardSummary& summary) {
  if (shares.opaque != nullptr) {
    return fmt::format(
        "the model is inside the {} '{}', which runs as one op; export it as TensorFlow's own ops",
        shares.opaque->op(), scoped_name(shares.opaque->origin()));
  }
  if (!summary.goal.empty())
    return "the search expects that to be quickest; --memory can ask for less on each device";
  if (!summary.whole_ops.empty()) {
    const ShardSummary::WholeOp& op = summary.whole_ops[0];
    return fmt::format("{} ({}) gathers its input, as {}", op.node, op.op, op.reason);
  }
  if (shares.has_unranked_input) return "an input's rank is unknown; pin it with --input-shape";
  if (batch_axis_of(mesh) < 0)
    return "no axis is called 'data', and no layout reaches the rest; give more, or --auto";
  return "the work has no batch of more than 1 to split; give layouts for its weights, or --auto";
}

}  // namespace

void summarize_unsplit_work(const Layouts& layouts, const ShardedProgram& sharded,
                            ShardSummary& summary) {
  constexpr double kLittle = 0.25;
  const Explainer explainer(layouts, sharded);
  for (const ReplicatedOp& op : sharded.replicated_ops)
    summary.whole_ops.push_back(explainer.explain(op));
  std::ranges::stable_sort(summary.whole_ops, std::greater(),
                           &ShardSummary::WholeOp::gathered_bytes);
  if (summary.devices.size() == 1 || !summary.stages.empty()) return;
  const WorkShares shares = measure(sharded);
  const bool is_little = shares.operations > 0
                             ? shares.split_operations < kLittle * shares.operations
                             : shares.opaque != nullptr;
  if (shares.splits_any && !is_little) return;
  summary.unsplit =
      fmt::format("{} is split: {}", shares.splits_any ? "little of the work" : "nothing",
                  why_unsplit(shares, sharded.mesh, summary));
}

}  // namespace graphshard
