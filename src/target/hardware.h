#pragma once

#include <string>
#include <string_view>

namespace graphshard {

struct OpWork;

// What the cost model knows of one device and its links. Units are seconds, bytes and operations.
struct Hardware {
  struct Link {
    double latency = 0;
    double bandwidth = 0;  // That one device can send.
  };

  std::string name;
  // Of a product of matrices, in float32 and in the 16-bit types.
  double flops = 0;
  double half_flops = 0;
  double memory_bandwidth = 0;
  // What the smallest op takes.
  double op_overhead = 0;
  // Beside its bytes and a link's latency: what a GPU takes for each copy to another, which waits
  // for the queues of both, and what TensorFlow takes to start a collective op.
  double copy_overhead = 0;
  double collective_op_overhead = 0;
  // 0 if it sets no limit.
  double memory = 0;
  Link within_host = {};
  Link between_hosts = {};
  // The devices of a host then read each other's tensors where they lie.
  bool is_cpu = false;
  // Where a target puts more devices in one process, they count as several hosts. 0: any number.
  int devices_per_host = 0;

  // What a device takes for one op.
  double seconds(const OpWork& work) const;
};

// A built-in profile, or else a hardware file. With no name: "cpu", or "a100" for GPUs.
Hardware load_hardware(std::string_view name_or_file, bool has_gpus);

// `path` names the text in errors.
Hardware parse_hardware(std::string_view text, std::string_view path);

}  // namespace graphshard
