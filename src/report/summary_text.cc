
#include "graphshard/shard.h"
#include "report/step_text.h"
#include "support/text.h"

namespace graphshard {
namespace {

std::string bytes_text(int64_t bytes) { return format_bytes(static_cast<double>(bytes)); }

std::string share_text(int64_t bytes, const ShardSummary& summary) {
  const double percent =
      100 * static_cast<double>(bytes) / std::max(static_cast<double>(summary.variable_bytes), 1.0);
  return fmt::format("{} ({:.{}f}%)", bytes_text(bytes), percent,
                     percent > 0 && percent < 1 ? 2 : 0);
}

// Devices in a row that hold about equally much share a line. If that leaves many, all do.
std::string variables_text(const ShardSummary& summary) {
  constexpr size_t kMostLines = 16;
  if (summary.variables.empty()) return "Variables: none\n";
  const std::string heading = text_line("Variables: {}, of {} in all", summary.variables.size(),
                                        bytes_text(summary.variable_bytes));
  const std::vector<ShardSummary::Device>& devices = summary.devices;
  std::vector<std::string> lines;
  for (size_t first = 0, end = 0; first < devices.size(); first = end) {
    const std::string share = share_text(devices[first].variable_bytes, summary);
    while (end < devices.size() && share_text(devices[end].variable_bytes, summary) == share) ++end;
    lines.push_back(text_line(
        "  {} on {}", share,
        end - first == 1
            ? devices[first].name
            : fmt::format("each of {} to {}", devices[first].name, devices[end - 1].name)));
  }
  if (lines.size() <= kMostLines) return heading + join(lines, "");
  const auto [least, most] =
      std::ranges::minmax_element(devices, {}, &ShardSummary::Device::variable_bytes);
  return heading + text_line("  {} to {} on each device",
                             share_text(least->variable_bytes, summary),
                             share_text(most->variable_bytes, summary));
}

std::string collectives_text(const ShardSummary& summary) {
  std::string text;
  for (const std::string& signature : summary.signatures) {
    std::string lines;
    bool in_loop = false;
    for (const ShardSummary::Exchanges& group : summary.exchanges) {
      if (group.signature != signature) continue;
      if (std::exchange(in_loop, group.in_loop) != group.in_loop)
        lines += "  In each iteration of its loops, such as for each token:\n";
      lines += text_line("{}{} {} over {}, {} from each device", in_loop ? "    " : "  ",
                         group.count, group.kind, join(group.axes, "+"), bytes_text(group.bytes));
    }
    text += text_line("Collectives in '{}':{}", signature, lines.empty() ? " none" : "") + lines;
  }
  return text;
}

std::string chosen_text(const ShardSummary& summary) {
  constexpr size_t kMostShown = 20;
  std::string text = summary.chosen.empty() ? "" : "The search chose:\n";
  for (size_t i = 0; i < summary.chosen.size(); ++i) {
    if (i == kMostShown) return text + "  and more; --save-layouts writes it all\n";
    text += text_line("  {}", summary.chosen[i]);
  }
  return text;
}

std::string replicated_ops_text(const ShardSummary& summary) {
  constexpr size_t kMostListed = 8;
  if (summary.whole_ops.empty()) return "Ops replicated on gathered inputs: none\n";
  std::string text = text_line("Ops replicated on gathered inputs: {}", summary.whole_ops.size());
  for (size_t i = 0; i < summary.whole_ops.size(); ++i) {
    if (i == kMostListed)
      return text + text_line("  and {} more; --json lists all", summary.whole_ops.size() - i);
    const ShardSummary::WholeOp& op = summary.whole_ops[i];
    text += text_line("  {} ({}): {}; its split inputs come to {}", op.node, op.op, op.reason,
                      bytes_text(op.gathered_bytes));
    const ShardSummary::WholeOp* before = i == 0 ? nullptr : &summary.whole_ops[i - 1];
    if (before == nullptr || before->cause != op.cause || before->remedy != op.remedy)
      text += text_line("    Cause: {}. Remedy: {}.", op.cause, op.remedy);
  }
  return text;
}

}  // namespace

std::string ShardSummary::to_text() const {
  std::string text =
      text_line("{} for {} device{} ({}){}", output.empty() ? "Dry run: a plan" : "Wrote " + output,
                devices.size(), devices.size() == 1 ? "" : "s", mesh,
                unsplit.empty() ? "" : ", but " + unsplit);
  text += chosen_text(*this) + variables_text(*this) + step_text(*this) + collectives_text(*this) +
          replicated_ops_text(*this) + estimates_text(*this);
  for (const std::string& note : notes) text += text_line("Note: {}", note);
  if (!saved_layouts.empty()) text += text_line("Layouts: {}", saved_layouts);
  for (const std::string& report : reports) text += text_line("Report: {}", report);
  if (!loading_code.empty()) text += "To load it:\n";
  for (const std::string_view line : split(loading_code, '\n')) {
    if (!line.empty()) text += text_line("    {}", line);
  }
  return text;
}

}  // namespace graphshard
