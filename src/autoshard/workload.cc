#include "autoshard/workload.h"

namespace graphshard {
namespace {

// Reads the sums off the decisions for tensor parallelism between two devices.
class WorkloadMeter {
 public:
  WorkloadMeter(ProgramFacts& facts, const PlanDrafts& drafts, const Hardware& hardware)
      : facts_(facts),
        drafts_(drafts),
        hardware_(hardware),
        options_(decide_for_few_collectives(graph_, facts, mesh_, 0).options) {}

  Workload run(std::span<const KeyedInput> inputs) {
    measure_inputs(inputs);
    for (size_t d = 0; d < graph_.decisions.size(); ++d) {
      ports_.push_back(lay_out_ports(graph_.decisions[d], {&options_[d], 1}, facts_, mesh_));
      if (graph_.decisions[d].node != nullptr) add_op(graph_.decisions[d], options_[d]);
    }
    for (const DecisionGraph::Holding& holding : graph_.holdings) add_holding(holding);
    for (const DecisionGraph::Flow& flow : graph_.flows) add_flow(flow);
    workload_.layers = drafts_.num_multiplied_weights();
    return std::move(workload_);
  }

 private:
  const PortLayouts& port(Port at) const { return ports_[at.decision][at.tensor]; }
  double size_of(Dim size) const { return std::max(1.0, facts_.symbols().estimate(size)); }

  void measure_inputs(std::span<const KeyedInput> inputs) {
    double largest = -1;
    for (const KeyedInput& input : inputs) {
      const Dims& sizes = facts_.of(input.value).dims;
      if (sizes.empty() || facts_.total_bytes(input.value) <= largest) continue;
      largest = facts_.total_bytes(input.value);
      workload_.rows = size_of(sizes[0]);
      workload_.length = sizes.size() > 1 ? size_of(sizes[1]) : 1;
    }
  }

  void add_op(const Decision& op, const Option& option) {
    const Rule& rule = facts_.rule(*op.node);
    double split_size = 1;
    for (size_t factor = 0; factor < option.splits.size(); ++factor) {
      if (!option.splits[factor].is_replicated()) split_size = size_of(rule.factors[factor].size);
    }
    const OpWork work = work_of(facts_, *op.node, Assignment(rule.factors.size()), mesh_);
    (op.is_update ? workload_.update_seconds : workload_.batch_seconds)
        .add(op.runs * (hardware_.seconds(work) - hardware_.op_overhead), split_size);
    (op.is_update ? workload_.update_ops : workload_.batch_ops) += op.runs;
  }

  Divisible& kind_held_by(const Decision& holder) {
    if (holder.container != Facts::kNoContainer &&
        facts_.containers().is_variable(holder.container))
      return drafts_.probe().is_slot(holder.container) ? workload_.slots : workload_.weights;
    return holder.is_update ? workload_.gradients : workload_.activations;
  }

  void add_holding(const DecisionGraph::Holding& holding) {
    const PortLayouts& tensor = port(holding.port);
    const auto& cuts = tensor.layouts[0].cuts();
    kind_held_by(graph_.decisions[holding.port.decision])
        .add(holding.count * tensor.bytes,
             cuts.empty() ? 1 : size_of(tensor.sizes[cuts[0].dimension]));
  }

  // A gather is half an all-reduce.
  void add_flow(const DecisionGraph::Flow& flow) {
    const Layout& from = port(flow.from).layouts[0];
    if (flow.is_fused || from.is_replicated() || from == port(flow.to).layouts[0]) return;
    const double sums = flow.runs * (from.is_partial() ? 1 : 0.5);
    workload_.sums += sums;
    workload_.summed_bytes += sums * port(flow.from).bytes;
  }

  ProgramFacts& facts_;
  const PlanDrafts& drafts_;
  const Hardware& hardware_;
  const DecisionGraph& graph_ = drafts_.decisions();
  Mesh mesh_ = Mesh({{"model", 2}});
  std::vector<Option> options_;
  std::vector<std::vector<PortLayouts>> ports_;
  Workload workload_;
};

}  // namespace

double Divisible::over(int ways) const {
  double total = 0;
  for (const auto& [size, amount] : by_size_) total += amount * largest_share(size, 1, ways);
  return total;
}

Workload measure_workload(ProgramFacts& facts, const PlanDrafts& drafts,
                          std::span<const KeyedInput> inputs, const Hardware& hardware) {
  return WorkloadMeter(facts, drafts, hardware).run(inputs);
}

}  // namespace graphshard
