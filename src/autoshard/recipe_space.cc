#include "autoshard/recipe_space.h"

#include <cmath>

namespace graphshard {
namespace {

// Past this, a layer's sums take longer than its products on any links.
constexpr int kWidestModel = 64;
constexpr int kShortestSequenceShard = 16;

std::vector<int> divisors_of(int number, double most) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= number && (divisor == 1 || divisor <= most); ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

// The axes are named after their parts, major to minor. Those of one device are left out.
Arrangement arrange(std::vector<Mesh::Axis> axes) {
  std::erase_if(axes, [](const Mesh::Axis& axis) { return axis.size == 1; });
  const Mesh mesh(std::move(axes));
  const auto named = [&](std::string_view name) {
    const int axis = mesh.find_axis(name);
    return axis < 0 ? AxisList() : AxisList::of({axis});
  };
  return {mesh, named("stage"), named("model"), named("sequence"), named("shard")};
}

class ArrangementLister {
 public:
  ArrangementLister(const SearchTask& task, const Workload& workload)
      : task_(task), workload_(workload) {}

  std::vector<Arrangement> run() {
    if (task_.open.mesh && devices_ > 1) {
      factor_devices();
    } else {
      assign_parts();
    }
    return std::move(arrangements_);
  }

 private:
  // Only where the rows run out, as it costs collectives that a split batch does not.
  double most_sequence_shards() const {
    return workload_.rows < devices_ ? workload_.length / kShortestSequenceShard : 1;
  }

  void factor_devices() {
    for (const int stages : divisors_of(devices_, task_.open.stage_axes ? workload_.layers : 1)) {
      for (const int model :
           divisors_of(devices_ / stages, workload_.layers > 0 ? kWidestModel : 1)) {
        const int rest = devices_ / stages / model;
        for (const int sequence : divisors_of(rest, most_sequence_shards()))
          add_orders(stages, rest / sequence, sequence, model);
      }
    }
  }

  // The minor axes lie within a host. The model's carries most, and so comes last. Where it leaves
  // room in a host, the gradients' sums or the stages' hops may have it.
  void add_orders(int stages, int data, int sequence, int model) {
    const bool idles = data > workload_.rows && (stages > 1 || sequence > 1);
    if (idles || (sequence > 1 && 2 * data <= workload_.rows)) return;
    arrangements_.push_back(
        arrange({{"stage", stages}, {"data", data}, {"sequence", sequence}, {"model", model}}));
    const int host = task_.host_size();
    if (host >= devices_ || sequence > 1 || data == 1) return;
    if (stages > 1 && model < host)
      arrangements_.push_back(arrange({{"data", data}, {"stage", stages}, {"model", model}}));
    if (stages > 1 || !workload_.trains()) return;
    for (const int hosts : {1, 4, 16}) {
      const int shards = hosts * host / model;
      if (shards > 1 && shards < data && data % shards == 0) {
        arrangements_.push_back(
            arrange({{"data", data / shards}, {"shard", shards}, {"model", model}}));
      }
    }
  }

  // No axis, and then each of those in the mask.
  std::vector<AxisList> none_or_one_of(uint32_t mask) const {
    std::vector<AxisList> choices(1);
    for (const int64_t axis : task_.fixed.mesh.splitting_axes().among(mask).to_vector())
      choices.push_back(AxisList::of({axis}));
    return choices;
  }

  void assign_parts() {
    const Plan& fixed = task_.fixed;
    const std::vector<AxisList> stage_choices =
        fixed.step.has_stages() ? std::vector{AxisList::of({fixed.step.stage_axis})}
                                : none_or_one_of(task_.open.stage_axes);
    const uint32_t may_split_sequences = most_sequence_shards() > 1 ? ~0U : 0;
    for (const AxisList stages : stage_choices) {
      for (const AxisList model : none_or_one_of(~stages.mask())) {
        const uint32_t rest = ~(stages.mask() | model.mask());
        for (const AxisList sequence : none_or_one_of(rest & may_split_sequences))
          arrangements_.push_back({fixed.mesh, stages, model, sequence});
      }
    }
    // Where the user's layouts split weights, that axis is the model's.
    uint32_t weight_axes = 0;
    for (const auto& [variable, layout, source] : fixed.given.variables) {
      if (source.kind != LayoutSource::Kind::kUnused) weight_axes |= layout.split_axes();
    }
    std::erase_if(arrangements_, [&](const Arrangement& arrangement) {
      return weight_axes != 0 && (arrangement.model.mask() & weight_axes) == 0;
    });
  }

  const SearchTask& task_;
  const Workload& workload_;
  int devices_ = task_.fixed.mesh.num_devices();
  std::vector<Arrangement> arrangements_;
};

// Those that divide the rows, and in the gaps between them, some that nearly do.
std::vector<int> micro_batch_counts(double device_rows) {
  constexpr double kMostWaste = 1.13;
  constexpr double kNear = 1.5;
  const auto most = static_cast<int>(std::min<double>(device_rows, StepPlan::kMostMicroBatches));
  std::vector<int> counts = divisors_of(most, most);
  for (int count = 2; count < most; ++count) {
    const auto is_near = [&](int other) {
      return std::max(count, other) < kNear * std::min(count, other);
    };
    if (std::ceil(device_rows / count) * count <= kMostWaste * device_rows &&
        std::ranges::none_of(counts, is_near))
      counts.push_back(count);
  }
  std::ranges::sort(counts);
  return counts;
}

template <typename Field>
void vary(std::vector<Recipe>& recipes, Field Recipe::*field, const std::vector<Field>& values) {
  std::vector<Recipe> all;
  for (const Field& value : values) {
    for (const Recipe& recipe : recipes) all.emplace_back(recipe).*field = value;
  }
  recipes = std::move(all);
}

}  // namespace

std::vector<Arrangement> list_arrangements(const SearchTask& task, const Workload& workload) {
  return ArrangementLister(task, workload).run();
}

std::vector<Recipe> list_recipes(const Arrangement& arrangement, const SearchTask& task,
                                 const Workload& workload) {
  const Plan& fixed = task.fixed;
  std::vector<Recipe> recipes = {{fixed.update.sharding, !fixed.given.sequence_axes.empty(),
                                  fixed.step.micro_batches, fixed.step.interleaving,
                                  fixed.step.kept_share}};
  if (!arrangement.shards.empty()) {
    recipes[0].sharding = StateSharding::kWeights;
  } else if (!arrangement.replicas().empty()) {
    const std::vector all = {StateSharding::kNone, StateSharding::kUpdate, StateSharding::kWeights};
    vary(recipes, &Recipe::sharding,
         filtered(all, [&](StateSharding sharding) { return sharding >= fixed.update.sharding; }));
  }
  const int model = arrangement.size(arrangement.model);
  if (model > 1 && workload.length >= model && arrangement.sequence.empty() &&
      fixed.given.sequence_axes.empty())
    vary(recipes, &Recipe::shards_sequence, {false, true});
  const int stages = arrangement.size(arrangement.stages);
  const bool has_limit = std::isfinite(task.most_bytes);
  if (task.open.micro_batches && (has_limit || stages > 1)) {
    vary(recipes, &Recipe::micro_batches,
         micro_batch_counts(std::ceil(workload.rows / arrangement.size(arrangement.batch()))));
  }
  if (task.open.interleaving && stages > 1) {
    const auto has_layers = [&](int count) {
      return count == 1 || 2 * count * stages <= workload.layers;
    };
    vary(recipes, &Recipe::interleaving, filtered(std::vector{1, 2, 4}, has_layers));
  }
  if (task.open.recomputation && has_limit && workload.trains())
    vary(recipes, &Recipe::kept_share, {std::nullopt, 0.5, 0.25, 0.125, 0.0625, 0.0});
  // Interleaving shortens the bubble only once all stages are busy.
  std::erase_if(recipes, [&](const Recipe& recipe) {
    return recipe.interleaving > fixed.step.interleaving && recipe.micro_batches < stages;
  });
  return recipes;
}

}  // namespace graphshard
