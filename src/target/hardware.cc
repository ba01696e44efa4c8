#include "target/hardware.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <array>
#include <set>

#include "sharding/op_work.h"
#include "support/encoding.h"
#include "support/error.h"
#include "support/text.h"
#include "target/peak.h"

namespace graphshard {
namespace {

constexpr double kGiga = 1e9;
constexpr double kTera = 1e12;
constexpr double kGibibyte = 1 << 30;

// A maker's peak figures. Products in float32 use TF32 where there is one, as TensorFlow's do.
struct GpuSheet {
  const char* name;
  double teraflops;
  double half_teraflops;
  double memory_gigabytes_per_second;
  double memory_gibibytes;
  // In one direction: to a GPU of the same host, and one GPU's share of a usual host's network.
  double link_gigabytes_per_second;
  double network_gigabytes_per_second;
};

constexpr std::array<GpuSheet, 8> kGpuSheets = {{
    {"t4", 8.1, 65, 320, 15, 16, 1},
    {"l4", 60, 121, 300, 22.5, 32, 1.5},
    {"v100", 15.7, 125, 900, 16, 150, 1.5},
    {"v100-32gb", 15.7, 125, 900, 32, 150, 1.5},
    {"a100", 156, 312, 1555, 40, 300, 12.5},
    {"a100-80gb", 156, 312, 2039, 80, 300, 25},
    {"h100", 495, 989, 3350, 79, 450, 50},
    {"h200", 495, 989, 4800, 140, 450, 50},
}};

Hardware gpu_profile(const GpuSheet& sheet) {
  // No program reaches the peaks.
  constexpr double kShareOfFlops = 0.6;
  constexpr double kShareOfBandwidth = 0.8;
  const auto bandwidth = [](double gigabytes) { return gigabytes * kGiga * kShareOfBandwidth; };
  return {.name = sheet.name,
          .flops = sheet.teraflops * kTera * kShareOfFlops,
          .half_flops = sheet.half_teraflops * kTera * kShareOfFlops,
          .memory_bandwidth = bandwidth(sheet.memory_gigabytes_per_second),
          .op_overhead = 5e-6,
          .copy_overhead = 10e-6,
          .collective_op_overhead = 200e-6,
          .memory = sheet.memory_gibibytes * kGibibyte,
          .within_host = {30e-6, bandwidth(sheet.link_gigabytes_per_second)},
          .between_hosts = {200e-6, bandwidth(sheet.network_gigabytes_per_second)},
          .devices_per_host = 8};
}

// What `calibrate` gives for one core of an AMD EPYC (Zen 3), with workers over loopback.
Hardware cpu_profile() {
  return {.name = "cpu",
          .flops = 80 * kGiga,
          .half_flops = 70 * kGiga,
          .memory_bandwidth = 20 * kGiga,
          .op_overhead = 0.7e-6,
          .within_host = {25e-6, 20 * kGiga},
          .between_hosts = {500e-6, 0.5 * kGiga},
          .is_cpu = true};
}

std::optional<Hardware> built_in_profile(std::string_view name) {
  const std::string lower = absl::AsciiStrToLower(std::string(name));
  if (lower == "cpu") return cpu_profile();
  for (const GpuSheet& sheet : kGpuSheets) {
    if (lower == sheet.name) return gpu_profile(sheet);
  }
  return std::nullopt;
}

std::string built_in_names() {
  std::string names = "cpu";
  for (const GpuSheet& sheet : kGpuSheets) names += fmt::format(", {}", sheet.name);
  return names;
}

class HardwareFile {
 public:
  explicit HardwareFile(std::string_view path) : path_(path) {}

  Hardware parse(std::string_view text) {
    for (const std::string_view whole_line : split(text, '\n')) {
      ++line_;
      const std::string_view line = trim(whole_line.substr(0, whole_line.find('#')));
      if (line.empty()) continue;
      const size_t equals = line.find('=');
      const std::string_view key = trim(line.substr(0, equals));
      if (seen_.empty() && key != "version") refuse("a hardware file begins with 'version = 1'");
      if (equals == std::string_view::npos)
        refuse(fmt::format("expected KEY = VALUE, not '{}'", line));
      if (!seen_.insert(key).second) refuse(fmt::format("'{}' is given twice", key));
      set(key, trim(line.substr(equals + 1)));
    }
    if (seen_.empty()) fail("{} is empty: a hardware file begins with 'version = 1'", path_);
    require_all();
    if (!seen_.contains("name")) hardware_.name = std::filesystem::path(path_).stem().string();
    return hardware_;
  }

 private:
  struct Figure {
    std::string_view key;
    double* value;
    bool may_be_zero;
    bool is_required = true;
  };

  std::array<Figure, 11> figures() {
    Hardware& h = hardware_;
    return {{{"flops", &h.flops, false},
             {"half_flops", &h.half_flops, false},
             {"memory_bandwidth", &h.memory_bandwidth, false},
             {"op_overhead", &h.op_overhead, true},
             {"copy_overhead", &h.copy_overhead, true, false},
             {"collective_op_overhead", &h.collective_op_overhead, true, false},
             {"memory", &h.memory, true, false},
             {"within_host.latency", &h.within_host.latency, true},
             {"within_host.bandwidth", &h.within_host.bandwidth, false},
             {"between_hosts.latency", &h.between_hosts.latency, true},
             {"between_hosts.bandwidth", &h.between_hosts.bandwidth, false}}};
  }

  [[noreturn]] void refuse(const std::string& why) const { fail("{}:{}: {}", path_, line_, why); }
  [[noreturn]] void refuse(std::string_view key, std::string_view takes,
                           std::string_view value) const {
    refuse(fmt::format("'{}' takes {}, not '{}'", key, takes, value));
  }

  void set(std::string_view key, std::string_view value) {
    if (key == "version") {
      if (value != "1") refuse(fmt::format("this graphshard reads version 1, not '{}'", value));
    } else if (key == "base") {
      if (seen_.size() != 2) refuse("'base' must follow 'version', before what changes it");
      const std::optional<Hardware> base = built_in_profile(value);
      if (!base) refuse(key, "one of " + built_in_names(), value);
      hardware_ = *base;
    } else if (key == "name") {
      hardware_.name = value;
    } else if (key == "kind") {
      if (value != "cpu" && value != "gpu") refuse(key, "cpu or gpu", value);
      hardware_.is_cpu = value == "cpu";
    } else if (key == "devices_per_host") {
      const int64_t count = parse_integer(value).value_or(-1);
      if (count < 0 || count > INT32_MAX) refuse(key, "a count", value);
      hardware_.devices_per_host = static_cast<int>(count);
    } else {
      set_figure(key, value);
    }
  }

  void set_figure(std::string_view key, std::string_view value) {
    // Within these, no product or quotient of figures overflows.
    constexpr double kLeast = 1e-30;
    constexpr double kMost = 1e30;
    std::vector<std::string_view> keys = {"base", "name", "kind", "devices_per_host"};
    for (const Figure& figure : figures()) {
      keys.push_back(figure.key);
      if (figure.key != key) continue;
      double& number = *figure.value;
      if (absl::SimpleAtod(std::string(value), &number) &&
          number >= (figure.may_be_zero ? 0 : kLeast) && number <= kMost) {
        return;
      }
      refuse(key,
             figure.may_be_zero ? "0 or a positive number, such as 2.5e-6 or 16e9"
                                : "a positive number, such as 19.5e12",
             value);
    }
    refuse(fmt::format("unknown key '{}'{}", key, suggestion(key, keys)));
  }

  void require_all() {
    if (seen_.contains("base")) return;
    const auto require = [&](std::string_view key) {
      if (!seen_.contains(key))
        fail("{} lacks '{}': give it, or a 'base' to take it from", path_, key);
    };
    require("kind");
    for (const Figure& figure : figures()) {
      if (figure.is_required) require(figure.key);
    }
  }

  std::string_view path_;
  int line_ = 0;
  std::set<std::string_view> seen_;
  Hardware hardware_;
};

}  // namespace

Hardware parse_hardware(std::string_view text, std::string_view path) {
  const std::string clean = plain_spaces(decode_text(text));
  return HardwareFile(path).parse(clean);
}

double Hardware::seconds(const OpWork& work) const {
  const double cpu_seconds =
      work.cpu_operations / flops + work.cpu_scratch_bytes / memory_bandwidth;
  return op_overhead + work.bytes / memory_bandwidth + (is_cpu ? cpu_seconds : 0) +
         work.operations / (work.is_half ? half_flops : flops);
}

double peak_flops(const Hardware& hardware, bool is_half) {
  const auto rate = is_half ? &Hardware::half_flops : &Hardware::flops;
  for (const GpuSheet& sheet : kGpuSheets) {
    if (!hardware.is_cpu && gpu_profile(sheet).*rate == hardware.*rate)
      return (is_half ? sheet.half_teraflops : sheet.teraflops) * kTera;
  }
  return hardware.*rate;
}

Hardware load_hardware(std::string_view name_or_file, bool has_gpus) {
  if (name_or_file.empty()) name_or_file = has_gpus ? "a100" : "cpu";
  if (const std::optional<Hardware> profile = built_in_profile(name_or_file)) return *profile;
  std::error_code error;
  if (!std::filesystem::exists(name_or_file, error)) {
    fail_usage("--hardware takes a file or one of {}; there is no file '{}'", built_in_names(),
               name_or_file);
  }
  return HardwareFile(name_or_file).parse(plain_spaces(read_text_file(name_or_file)));
}

}  // namespace graphshard
