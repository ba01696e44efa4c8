#include "cost/memory_limit.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <cmath>

#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr std::string_view kSizePrefixes = "kmgt";

using Takers = std::vector<std::pair<double, std::string_view>>;

void list_largest(std::string_view what, double total, Takers takers,
                  std::vector<std::string>& lines) {
  constexpr size_t kShown = 5;
  std::ranges::stable_sort(takers, std::greater(), &Takers::value_type::first);
  lines.push_back(fmt::format("{} of {}", format_bytes(total), what));
  for (const auto& [bytes, name] : std::span(takers).first(std::min(takers.size(), kShown)))
    lines.push_back(fmt::format("  {:>10}  {}", format_bytes(bytes), name));
  if (takers.size() > kShown) lines.emplace_back("         ...");
}

// The least size that --memory can spell in a few digits and that holds `bytes`.
std::string memory_size_holding(double bytes) {
  size_t prefix = 0;
  for (bytes /= 1024; bytes >= 1024 && prefix + 1 < kSizePrefixes.size(); ++prefix) bytes /= 1024;
  return fmt::format("{:.1f}{}iB", std::floor(bytes * 10 + 1) / 10,
                     absl::ascii_toupper(kSizePrefixes[prefix]));
}

std::vector<std::string> what_takes_memory(const Estimate& call, const LocalProgram& program,
                                           const std::string& assumed) {
  const auto device =
      static_cast<int>(std::ranges::max_element(call.peak_bytes) - call.peak_bytes.begin());
  Takers variables;
  for (const ShardedVariable& sharded : program.variables)
    variables.emplace_back(bytes_on_device(sharded, program.mesh, device), sharded.variable.name);
  for (const HostState& state : program.host_state)
    variables.emplace_back(bytes_on_device(state, device), state.name);
  Takers tensors;
  for (const auto& [origin, bytes] : call.at_peak) tensors.emplace_back(bytes, origin.node);
  std::vector<std::string> lines;
  list_largest(program.host_state.empty() ? "variables" : "variables, hash tables and strings",
               call.variable_bytes[device], std::move(variables), lines);
  list_largest("other tensors at the peak", call.peak_bytes[device] - call.variable_bytes[device],
               std::move(tensors), lines);
  if (!assumed.empty()) lines.push_back(assumed);
  return lines;
}

}  // namespace

double parse_memory_size(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(plain_spaces(trim(text)));
  const size_t end = std::min(lower.find_first_of("kmgtb"), lower.size());
  const std::string unit = lower.substr(end);
  double scale = unit.empty() || unit == "b" ? 1 : 0;
  if (const size_t prefix = unit.empty() ? std::string::npos : kSizePrefixes.find(unit[0]);
      prefix != std::string::npos) {
    const std::string rest = unit.substr(1);
    const double base = rest == "b" ? 1000 : rest.empty() || rest == "i" || rest == "ib" ? 1024 : 0;
    scale = std::pow(base, prefix + 1);
  }
  double number = 0;
  if (!absl::SimpleAtod(lower.substr(0, end), &number) || !(number * scale >= 1) ||
      std::isinf(number))
    fail_usage("--memory takes a size such as 16GiB or 512MB, not '{}'", text);
  return number * scale;
}

void check_found_plan(std::span<const Estimate> calls, double most_bytes,
                      const LocalProgram& program, const std::string& assumed) {
  const Estimate& fullest = *std::ranges::max_element(calls, {}, &Estimate::fullest_bytes);
  if (most_bytes == 0 || fullest.fullest_bytes() <= most_bytes) return;
  const int devices = program.mesh.num_devices();
  const double all_bytes = std::reduce(fullest.peak_bytes.begin(), fullest.peak_bytes.end());
  throw_error(
      fmt::format(
          "no plan fits in {} of memory on each of {} device(s); the least that would do is "
          "--memory {}, and to hold as much would take {:.0f} such devices or more",
          format_bytes(most_bytes), devices, memory_size_holding(fullest.fullest_bytes()),
          std::max(devices + 1.0, std::ceil(all_bytes / most_bytes))),
      what_takes_memory(fullest, program, assumed));
}

void check_given_plan(std::span<const Estimate> calls, double most_bytes,
                      const LocalProgram& program, const std::string& assumed,
                      const std::function<std::string()>& flags_that_fit) {
  const Estimate& fullest = *std::ranges::max_element(calls, {}, &Estimate::fullest_bytes);
  if (most_bytes == 0 || fullest.fullest_bytes() <= most_bytes) return;
  const std::string flags = flags_that_fit();
  throw_error(
      fmt::format("these layouts do not fit in {} of memory on each device, but need --memory {}; "
                  "{}--auto looks for others",
                  format_bytes(most_bytes), memory_size_holding(fullest.fullest_bytes()),
                  flags.empty() ? "" : fmt::format("they would fit with {}, and ", flags)),
      what_takes_memory(fullest, program, assumed));
}

}  // namespace graphshard
