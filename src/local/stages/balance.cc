#include "local/stages/balance.h"

#include <cmath>
#include <limits>

namespace graphshard {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

int pinned_stage(const Layer& layer, const StepPlan& step) {
  for (const int variable : layer.variables) {
    if (step.stage_of(variable) != StepPlan::kOpen) return step.stage_of(variable);
  }
  return StepPlan::kOpen;
}

// Cuts the layers into runs, of which run r is on stage r modulo the stages. It minimises the sum
// of a high power of the runs' loads, so the slowest counts most and the others still even out.
class Balancer {
 public:
  Balancer(const std::vector<Layer>& layers, const std::vector<int>& pins,
           const LocalProgram& program, const Target& target)
      : layers_(layers),
        pins_(pins),
        step_(program.step),
        stages_(step_.num_stages(target.mesh)),
        runs_(stages_ * step_.interleaving) {
    double weights = 0;
    for (const Layer& layer : layers) {
      total_seconds_ += layer.seconds;
      weights += layer.weight_bytes;
      trains_ |= layer.activation_bytes > 0;
    }
    double state = 0;
    for (const ShardedVariable& variable : program.variables)
      state += static_cast<double>(bytes_on_device(variable, program.mesh, 0));
    // With each weight go its slots, and its gradient.
    bytes_for_a_weight_ = std::max(1.0, state / std::max(weights, 1.0)) + (trains_ ? 1 : 0);
    for (const Layer& layer : layers) total_bytes_ += bytes_of(layer, in_flight(runs_ / 2));
    // The same cuts on all hardware, where a plan could not pin them.
    if (!std::ranges::all_of(layers, &Layer::has_own_variable)) return;
    const Hardware& hardware = program.hardware;
    most_bytes_ = hardware.memory / step_.interleaving;
    const bool has_hosts =
        target.hosts.front() != target.hosts.back() ||
        (hardware.devices_per_host > 0 && target.num_devices() > hardware.devices_per_host);
    bandwidth_ = (has_hosts ? hardware.between_hosts : hardware.within_host).bandwidth;
  }

  std::vector<int> run() const {
    const size_t count = layers_.size();
    std::vector<double> least(count + 1, kInfinity);
    least[0] = 0;
    std::vector<std::vector<size_t>> begins(runs_, std::vector<size_t>(count + 1));
    for (int run = 0; run < runs_; ++run) least = add_run(run, least, begins[run]);
    std::vector<int> stages(count);
    size_t end = count;
    for (int run = runs_; run-- > 0; end = begins[run][end])
      std::fill(stages.data() + begins[run][end], stages.data() + end, run % stages_);
    return stages;
  }

 private:
  // The micro-batches between their forward and their backward pass.
  double in_flight(int run) const { return std::min(step_.micro_batches, runs_ - run); }

  double bytes_of(const Layer& layer, double micro_batches) const {
    constexpr double kLeastKept = 0.1;
    const double kept = std::max(step_.kept_share.value_or(1), kLeastKept);
    return layer.weight_bytes * bytes_for_a_weight_ + layer.activation_bytes * kept * micro_batches;
  }

  // Loads are multiples of an even share.
  double price(double seconds, double bytes, int misplaced) const {
    // Without a limit, memory counts only where it is very uneven.
    constexpr double kWeightOfMemory = 0.3;
    constexpr double kWeightOfExcess = 4;
    constexpr double kPriceOfMisplacing = 1e30;
    double load = std::max(seconds * runs_ / std::max(total_seconds_, 1e-30),
                           kWeightOfMemory * bytes * runs_ / std::max(total_bytes_, 1.0));
    if (most_bytes_ > 0 && bytes > most_bytes_) load += kWeightOfExcess * (bytes / most_bytes_ - 1);
    const double square = load * load;
    return square * square * square * square + misplaced * kPriceOfMisplacing;
  }

  // `before` has the least price of each number of layers in the earlier runs.
  std::vector<double> add_run(int run, const std::vector<double>& before,
                              std::vector<size_t>& begins) const {
    const double transfers = trains_ ? 2 : 1;
    std::vector<double> least(before.size(), kInfinity);
    for (size_t end = run + 1; end + (runs_ - run - 1) <= layers_.size(); ++end) {
      double seconds = 0;
      double bytes = 0;
      int misplaced = 0;
      for (size_t begin = end; begin-- > 0;) {
        seconds += layers_[begin].seconds;
        bytes += bytes_of(layers_[begin], in_flight(run));
        misplaced += pins_[begin] != StepPlan::kOpen && pins_[begin] != run % stages_ ? 1 : 0;
        if (price(seconds, bytes, misplaced) > least[end]) break;
        const double sent = layers_[begin].cut_bytes * transfers / bandwidth_;
        const double total = before[begin] + price(seconds + sent, bytes, misplaced);
        if (total >= least[end]) continue;
        least[end] = total;
        begins[end] = begin;
      }
    }
    return least;
  }

  const std::vector<Layer>& layers_;
  const std::vector<int>& pins_;
  const StepPlan& step_;
  int stages_;
  int runs_;
  bool trains_ = false;
  double total_seconds_ = 0;
  double total_bytes_ = 0;
  double bytes_for_a_weight_ = 1;
  double most_bytes_ = 0;  // Of a run; 0 for no limit.
  double bandwidth_ = load_hardware("cpu", /*has_gpus=*/false).within_host.bandwidth;
};

}  // namespace

std::vector<int> balance_stages(const std::vector<Layer>& layers, const LocalProgram& program,
                                const Target& target) {
  const StepPlan& step = program.step;
  const std::vector<int> pins =
      mapped(layers, [&](const Layer& layer) { return pinned_stage(layer, step); });
  const bool is_open =
      is_one_of(StepPlan::kOpen, pins) &&
      std::ssize(layers) >= int64_t{step.num_stages(target.mesh)} * step.interleaving;
  std::vector<int> stages = is_open ? Balancer(layers, pins, program, target).run() : pins;
  for (size_t i = 0; i < stages.size(); ++i) {
    if (pins[i] != StepPlan::kOpen) stages[i] = pins[i];
    if (stages[i] == StepPlan::kOpen) stages[i] = i == 0 ? 0 : stages[i - 1];
  }
  return stages;
}

}  // namespace graphshard
