#include "local/micro_batches/crossings.h"

#include <map>

#include "local/recompute/min_cut.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

using NodeSet = absl::flat_hash_set<const Node*>;

// What a byte that need not be kept is worth, in the time that it takes to move one. At the first
// price only element-wise ops are repeated, and at the second products too.
constexpr double kPriceOfCheapOps = 8;
constexpr double kPriceOfProducts = 1e5;
// Unless the user asks for it, products are repeated only if that keeps this much less. So it is
// where a loss needs the whole batch, but not between the layers of a batch normalisation.
constexpr double kGainWorthAPass = 4;

class Crossing {
 public:
  Crossing(Phases& phases, int phase, TimeFlow& flow, LocalProgram& program)
      : phases_(phases), phase_(phase), flow_(flow), program_(program) {}

  // Returns the operations that are repeated for one micro-batch.
  double run() {
    find_values();
    if (wanted_.empty()) return 0;
    const auto choose = [&](double price) {
      return choose_recomputed(program_, block_, wanted_, kept_anyway_, price);
    };
    const NodeSet cheap = choose(kPriceOfCheapOps);
    const NodeSet all = choose(kPriceOfProducts);
    const bool takes_all =
        program_.step.kept_share == 0.0 || kept_bytes(all) * kGainWorthAPass <= kept_bytes(cheap);
    if (!takes_all) sparable_bytes_ = std::max(0.0, kept_bytes(cheap) - kept_bytes(all));
    return copy(takes_all ? all : cheap);
  }

  double sparable_bytes() const { return sparable_bytes_; }

  // Of one micro-batch, if the phase with most to take computes `repeated` again.
  double kept_bytes(const NodeSet& repeated = {}) const {
    absl::flat_hash_set<Value> buffers;
    for (Node* node : block_) {
      for (const Use use : data_uses(*node)) {
        const int later = phases_.phase_of(*use.user);
        const bool is_kept = repeated.contains(node)
                                 ? later > phase_ && later != taker_
                                 : later > phase_ || repeated.contains(use.user);
        if (is_kept && !flow_.is_sink(*node)) buffers.insert(buffer_of(use.value()));
      }
    }
    double bytes = 0;
    for (const Value buffer : buffers) bytes += program_.bytes_of(buffer).value_or(0);
    return bytes;
  }

 private:
  Value buffer_of(Value value) const {
    while (has_trait(*value.node, kAliasesOperand) && value.node->num_inputs() > 0 &&
           phases_.phase_of(*value.node->input(0).node) == phase_)
      value = value.node->input(0);
    return value;
  }

  // A node is repeated in one phase at most, and not for another repeat: or each phase would
  // begin with all earlier ones.
  void find_values() {
    std::map<int, double> bytes_by_taker;
    std::vector<Use> uses;
    for (Node* node : block_) {
      for (const Use use : data_uses(*node)) {
        const int later = phases_.phase_of(*use.user);
        if (later <= phase_ || flow_.is_sink(*node)) continue;
        uses.push_back(use);
        bytes_by_taker[later] += program_.bytes_of(use.value()).value_or(0);
      }
    }
    if (uses.empty()) return;
    taker_ =
        std::ranges::max_element(bytes_by_taker, {}, [](const auto& t) { return t.second; })->first;
    absl::flat_hash_set<std::pair<Value, bool>> seen;
    for (const Use use : uses) {
      const bool is_open = phases_.phase_of(*use.user) == taker_ &&
                           !use.user->has_attr(kRecomputedAttr) &&
                           flow_.differs_in_time(use.value());
      if (seen.insert({use.value(), is_open}).second)
        (is_open ? wanted_ : kept_anyway_).push_back(use.value());
    }
  }

  double copy(const NodeSet& repeated) {
    absl::flat_hash_map<const Node*, Node*> twins;
    std::vector<Node*> added;
    double operations = 0;
    for (Node* node : block_) {
      if (!repeated.contains(node)) continue;
      const std::vector<Use> uses = data_uses(*node);
      Node* twin = twins[node] =
          added.emplace_back(add_recomputation(program_, *node, node->graph()));
      flow_.add_twin(*twin, *node);
      operations += value_or(program_.work, twin).operations;
      for (const Value input : node->inputs()) {
        Node* source = value_or(twins, input.node, input.node);
        twin->add_input(source->output(input.index));
      }
      for (const Use use : uses) {
        if (phases_.phase_of(*use.user) == taker_) use.redirect(twin->output(use.value().index));
      }
    }
    phases_.add_first(added, taker_);
    return operations;
  }

  Phases& phases_;
  int phase_;
  TimeFlow& flow_;
  LocalProgram& program_;
  // Without the sums over time, whose results are no micro-batch's.
  std::vector<Node*> block_ = filtered(phases_.members()[phase_],
                                       [this](const Node* node) { return !flow_.is_sink(*node); });
  int taker_ = Phases::kNone;
  double sparable_bytes_ = 0;
  std::vector<Value> wanted_;
  std::vector<Value> kept_anyway_;
};

// The nearest op of the model, where the node only moves its result.
const Node& model_op_for(const Node& node) {
  const Node* op = &node;
  while ((is_collective(*op) || op->is(kCollectOp)) && op->num_inputs() > 0) op = op->input(0).node;
  return *op;
}

}  // namespace

void settle_crossings(Phases& phases, TimeFlow& flow, LocalProgram& program, int entry) {
  const auto count = static_cast<double>(program.step.micro_batches);
  std::vector<Barrier> barriers;
  for (int phase = static_cast<int>(phases.members().size()); phase-- > 0;) {
    const std::vector<Node*> awaited = phases.barriers(phase);
    Crossing crossing(phases, phase, flow, program);
    const double operations = crossing.run();
    double bytes = crossing.kept_bytes();
    for (const Node* node : phases.members()[phase]) {
      const bool keeps_all = flow.is_sink(*node) && !node->is(kAllReduceOp);
      if (keeps_all && is_one_of(node, awaited))
        bytes += program.bytes_of(node->input(0)).value_or(0);
    }
    if (awaited.empty() && bytes == 0 && operations == 0) continue;
    const Node& op =
        model_op_for(awaited.empty() ? *phases.members()[phase].back() : *awaited.back());
    barriers.push_back({entry, op.origin(), op.op(), bytes * count, operations * count,
                        crossing.sparable_bytes() * count});
  }
  program.barriers.insert(program.barriers.end(), barriers.rbegin(), barriers.rend());
}

}  // namespace graphshard
