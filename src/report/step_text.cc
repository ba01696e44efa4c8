#include "report/step_text.h"

#include "support/lists.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr size_t kMostListed = 8;

std::string size_text(int64_t bytes) { return format_bytes(static_cast<double>(bytes)); }

std::string seconds_text(double seconds) {
  if (seconds >= 100) return fmt::format("{:.0f} s", seconds);
  return seconds >= 0.9995 ? fmt::format("{:.3g} s", seconds)
                           : fmt::format("{:.3g} ms", seconds * 1e3);
}

std::string percent_text(double part, double whole = 1) {
  const double percent = whole > 0 ? 100 * part / whole : 0;
  if (percent > 0 && percent < 0.1) return "under 0.1%";
  return fmt::format("{:.{}f}%", percent, percent > 0 && percent < 10 ? 1 : 0);
}

std::string barrier_text(const ShardSummary::Barrier& barrier) {
  std::string cost = fmt::format("{} is kept on a device", size_text(barrier.kept_bytes));
  if (barrier.repeated_share > 0)
    cost += fmt::format(", and {} of the products run again", percent_text(barrier.repeated_share));
  return text_line("  Barrier in '{}': {} ({}) needs the whole batch; {}", barrier.signature,
                   barrier.node, barrier.op, cost);
}

std::string micro_batches_text(const ShardSummary& summary) {
  if (summary.micro_batches == 1) return "";
  std::vector<ShardSummary::Barrier> barriers = summary.barriers;
  std::ranges::stable_sort(barriers, std::greater(), &ShardSummary::Barrier::kept_bytes);
  std::string text = text_line("Micro-batches: {}", summary.micro_batches);
  for (size_t i = 0; i < std::min(barriers.size(), kMostListed); ++i)
    text += barrier_text(barriers[i]);
  if (barriers.size() > kMostListed)
    text += text_line("  and {} more barriers; --json lists all", barriers.size() - kMostListed);
  if (!summary.recomputes && summary.sparable_bytes > 0) {
    text += text_line("  --recompute would keep {} less, by repeating products",
                      format_bytes(static_cast<double>(summary.sparable_bytes)));
  }
  return text;
}

// "devices 4 to 7", or "devices 1, 3, ... 7".
std::string devices_text(const std::vector<int>& devices) {
  const auto number = [](int device) { return std::to_string(device); };
  if (devices.size() == 1) return "device " + number(devices[0]);
  if (devices.size() > 2 && devices.back() - devices[0] + 1 == std::ssize(devices))
    return fmt::format("devices {} to {}", devices[0], devices.back());
  if (devices.size() <= 4) return "devices " + join(mapped(devices, number), ", ");
  return fmt::format("devices {}, {}, ... {}", devices[0], devices[1], devices.back());
}

std::string variables_text(const ShardSummary& summary, int stage) {
  auto held = filtered(summary.variables, [&](const auto& each) { return each.stage == stage; });
  // A weight goes before its optimizer's slots, which have longer names.
  std::ranges::stable_sort(held, {}, [](const ShardSummary::Variable& variable) {
    return std::pair(-variable.bytes, variable.name.size());
  });
  const std::vector<std::string> names = mapped(held, &ShardSummary::Variable::name);
  if (names.size() <= 3) return names.empty() ? "no variables" : join(names, ", ");
  return fmt::format("{} and {} more variables", names[0], names.size() - 1);
}

// The times are those of the signature that takes longest. Of many stages, it lists the ends, the
// busiest and the fullest.
std::string stages_text(const ShardSummary& summary) {
  if (summary.stages.empty() || summary.estimates.empty()) return "";
  const auto& call =
      *std::ranges::max_element(summary.estimates, {}, &ShardSummary::Estimate::seconds);
  const size_t count = summary.stages.size();
  std::string text = text_line(
      "Stages: {} along {}{}; the bubble is {} of '{}'", count, summary.pipeline,
      summary.interleaving > 1 ? fmt::format(", each with {} runs of layers", summary.interleaving)
                               : "",
      percent_text(call.idle_seconds, call.seconds), call.signature);
  using Stage = ShardSummary::Estimate::Stage;
  const Stage* busiest = &*std::ranges::max_element(call.stages, {}, &Stage::busy_seconds);
  const Stage* fullest = &*std::ranges::max_element(call.stages, {}, &Stage::peak_bytes);
  const auto is_listed = [&](size_t s) {
    return count <= kMostListed || s < 2 || s + 2 >= count || &call.stages[s] == busiest ||
           &call.stages[s] == fullest;
  };
  for (size_t s = 0; s < count; ++s) {
    if (!is_listed(s)) {
      if (is_listed(s - 1)) text += "  ...\n";
      continue;
    }
    text += text_line(
        "  {} on {}: busy for {}, at most {}; {}", s, devices_text(summary.stages[s].devices),
        seconds_text(call.stages[s].busy_seconds), size_text(call.stages[s].peak_bytes),
        variables_text(summary, static_cast<int>(s)));
  }
  return text;
}

std::string recomputation_text(const ShardSummary& summary) {
  std::string text;
  for (const ShardSummary::Estimate& e : summary.estimates) {
    if (e.recomputed.empty()) continue;
    int64_t count = 0;
    std::vector<std::string> costliest;
    for (const ShardSummary::Estimate::Recomputed& each : e.recomputed) {
      count += each.count;
      if (costliest.size() < 3) costliest.push_back(fmt::format("{} {}", each.count, each.op));
    }
    text += text_line("Recomputed in '{}': {} op{} ({}{}), for {}, or {} of the call", e.signature,
                      count, count == 1 ? "" : "s", join(costliest, ", "),
                      e.recomputed.size() > costliest.size() ? ", ..." : "",
                      seconds_text(e.recomputed_seconds),
                      percent_text(e.recomputed_seconds, e.seconds));
  }
  return text.empty() && summary.recomputes ? "Recomputed: nothing\n" : text;
}

// How a standard plan was made to fit, or that it does not.
std::string remarks_on(const ShardSummary::ComparedPlan& plan) {
  std::vector<std::string> remarks;
  const std::vector<std::string_view> words = split(plan.flags, ' ');
  if (const auto flag = std::ranges::find(words, "--micro-batches"); words.end() - flag > 1)
    remarks.push_back(fmt::format("{} micro-batches", flag[1]));
  if (is_one_of("--recompute", words)) remarks.emplace_back("recomputed");
  if (!plan.fits) remarks.emplace_back("does not fit");
  return join(remarks, ", ");
}

std::string compared_text(const ShardSummary& summary) {
  if (summary.compared.empty()) return "";
  std::vector<std::vector<std::string>> rows = {{"", "Mesh", "Time", "Memory", "Of peak", ""}};
  for (const ShardSummary::ComparedPlan& plan : summary.compared) {
    rows.push_back({plan.name, plan.mesh, seconds_text(plan.seconds), size_text(plan.peak_bytes),
                    percent_text(plan.share_of_peak), remarks_on(plan)});
  }
  const auto width = [&](size_t column) {
    return std::ranges::max(mapped(rows, [&](const auto& row) { return row[column].size(); }));
  };
  std::string text = "Beside the standard plans:\n";
  for (const std::vector<std::string>& row : rows) {
    const std::string line =
        fmt::format("{:{}}  {:{}}  {:>{}}  {:>{}}  {:>{}}  {}", row[0], width(0), row[1], width(1),
                    row[2], width(2), row[3], width(3), row[4], width(4), row[5]);
    text += text_line("  {}", line.substr(0, line.find_last_not_of(' ') + 1));
  }
  return text;
}

}  // namespace

std::string step_text(const ShardSummary& summary) {
  return micro_batches_text(summary) + stages_text(summary) + recomputation_text(summary);
}

std::string estimates_text(const ShardSummary& summary) {
  if (summary.estimates.empty()) return "";
  std::string text = text_line("Estimates for {}:", summary.hardware);
  for (const ShardSummary::Estimate& e : summary.estimates) {
    text += text_line(
        "  '{}': {} ({} of compute, {} of collectives{}), at most {} on a device", e.signature,
        seconds_text(e.seconds), seconds_text(e.compute_seconds), seconds_text(e.exchange_seconds),
        e.stages.empty() ? "" : fmt::format(", {} idle", seconds_text(e.idle_seconds)),
        size_text(e.peak_bytes));
    if (summary.goal == "throughput")
      text += text_line("    With many calls at once, one ends every {}",
                        seconds_text(e.seconds_between_calls));
  }
  return text + compared_text(summary);
}

}  // namespace graphshard
