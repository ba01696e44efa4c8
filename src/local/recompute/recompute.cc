#include "local/recompute/recompute.h"

#include "local/devices.h"
#include "local/recompute/forward_blocks.h"
#include "local/recompute/loop_pair.h"
#include "local/recompute/prices.h"
#include "local/shapes.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

// Goes through the backward pass, and makes each copy where it is first needed.
class Copier {
 public:
  Copier(LocalProgram& program, const Sweep& sweep, Gates& gates, const ForwardBlocks& blocks,
         absl::flat_hash_map<const Node*, size_t> chosen)
      : program_(program),
        sweep_(sweep),
        gates_(gates),
        blocks_(blocks),
        chosen_(std::move(chosen)) {}

  void run() {
    for (Node* user : sweep_.backward()) {
      const Value gradient = gates_.gradient_before(*user);
      if (!gradient || has_trait(*user, kReadsShape)) continue;
      const bool would_run_early = sweep_.is_aside(*user) && takes_activation(*user);
      const bool waits = redirect(*user, gradient);
      if (would_run_early && !waits && may_be_recomputed(*user) &&
          gates_.may_wait(*user, gates_.wait_for(gradient)))
        gates_.hold_back(*user, gradient);
    }
  }

 private:
  struct Copy {
    Node* node;
    Value gradient;  // The last that it waits for.
    Gates::Wait wait;
  };

  bool takes_activation(const Node& node) const {
    return std::ranges::any_of(node.inputs(), [&](Value v) { return blocks_.is_activation(v); });
  }

  // A small result is kept even if its node is copied.
  bool has_copy(Value value) const {
    return chosen_.contains(value.node) && blocks_.is_activation(value);
  }

  // Between blocks, the original is kept.
  bool takes_copy(const Node& original, Value operand) const {
    return has_copy(operand) && chosen_.at(operand.node) == chosen_.at(&original);
  }

  // Returns whether the user now waits for the gradient.
  bool redirect(Node& user, Value gradient) {
    bool waits = false;
    for (int i = 0; i < user.num_inputs(); ++i) {
      const Value wanted = user.input(i);
      if (!has_copy(wanted) || devices_of(*wanted.node) != devices_of(user)) continue;
      const Copy copy = copy_of(*wanted.node, gradient);
      if (!gates_.may_wait(user, copy.wait)) continue;
      user.set_input(i, copy.node->output(wanted.index));
      waits |= copy.gradient == gradient;
    }
    return waits;
  }

  Copy copy_of(Node& goal, Value gradient) {
    for (std::vector<Node*> pending = {&goal}; !pending.empty();) {
      Node& original = *pending.back();
      const size_t before = pending.size();
      for (const Value operand : original.inputs()) {
        if (takes_copy(original, operand) && !copies_.contains(operand.node))
          pending.push_back(operand.node);
      }
      if (pending.size() > before) continue;
      pending.pop_back();
      if (!copies_.contains(&original)) add_copy(original, gradient);
    }
    return copies_.at(&goal);
  }

  void add_copy(Node& original, Value gradient) {
    Copy copy{add_recomputation(program_, original, original.graph()), gradient,
              gates_.wait_for(gradient)};
    bool waits = false;
    for (int i = 0; i < original.num_inputs(); ++i) {
      Value operand = original.input(i);
      if (takes_copy(original, operand)) {
        const Copy& earlier = copies_.at(operand.node);
        operand.node = earlier.node;
        copy.wait = gates_.combined(copy.wait, earlier.wait);
        waits |= earlier.gradient == gradient;
      }
      copy.node->add_input(operand);
    }
    if (!waits) gates_.hold_back(*copy.node, gradient);
    copies_.emplace(&original, copy);
  }

  LocalProgram& program_;
  const Sweep& sweep_;
  Gates& gates_;
  const ForwardBlocks& blocks_;
  absl::flat_hash_map<const Node*, size_t> chosen_;
  absl::flat_hash_map<const Node*, Copy> copies_;
};

// By stage, the micro-batches that are between their forward and their backward pass.
std::vector<double> in_flight_within(const LocalProgram& program, const Node* owner) {
  const int stages = program.step.num_stages(program.mesh);
  const bool is_pipelined = owner != nullptr && owner->has_attr(kMicroBatchesAttr);
  // With interleaving, it is the mean over a stage's runs of layers.
  const int at_first_stage = stages * (program.step.interleaving + 1) / 2;
  std::vector<double> counts;
  for (int stage = 0; stage < stages; ++stage)
    counts.push_back(is_pipelined ? std::min(at_first_stage - stage, program.step.micro_batches)
                                  : 1);
  return counts;
}

class Recomputation {
 public:
  Recomputation(LocalProgram& program, bool is_for_gpus)
      : program_(program), is_for_gpus_(is_for_gpus) {}

  // `owner` is null for an entry.
  void run_within(Function& region, const Node* owner) {
    for (const Node* node : region.body().nodes()) {
      for (Function* inner : regions_of(*node)) run_within(*inner, node);
    }
    const std::vector<double> in_flight = in_flight_within(program_, owner);
    std::vector<LoopPair> loops = LoopPair::all_in(program_, region);
    const Sweep sweep(region);
    if (sweep.turns().size() < 2) return run_at_turn(region, sweep, std::move(loops), in_flight);
    // Such as a discriminator's step and then a generator's.
    for (auto turn = sweep.turns().rbegin(); turn != sweep.turns().rend(); ++turn)
      run_at_turn(region, Sweep(region, *turn), std::exchange(loops, {}), in_flight);
  }

 private:
  void run_at_turn(Function& region, const Sweep& sweep, std::vector<LoopPair> loops,
                   const std::vector<double>& in_flight) {
    if (sweep.backward().empty() && loops.empty()) return;
    Gates gates(program_, region, sweep);
    ForwardBlocks blocks(program_, sweep, gates, in_flight, is_for_gpus_);
    Budget budget(in_flight);
    blocks.add_to(budget, ladders_);
    const std::vector<size_t> numbers = mapped(loops, [&](const LoopPair& pair) {
      return budget.add_block(stage_of(pair.forward()), ladders_.of(pair.problem()),
                              value_or(program_.iterations, &pair.forward(), 1));
    });
    const std::vector<const CutProblem::Answer*> answers = budget.choose(*program_.step.kept_share);
    Copier(program_, sweep, gates, blocks, blocks.chosen(answers)).run();
    for (size_t i = 0; i < loops.size(); ++i) loops[i].apply(*answers[numbers[i]]);
    remove_unused(region);
  }

  LocalProgram& program_;
  bool is_for_gpus_;
  Ladders ladders_;
};

}  // namespace

void recompute_activations(LocalProgram& program, bool is_for_gpus) {
  if (!program.step.kept_share) return;
  infer_local_shapes(program);
  Recomputation recomputation(program, is_for_gpus);
  for (const Entry& entry : program.entries) recomputation.run_within(*entry.function, nullptr);
}

}  // namespace graphshard
