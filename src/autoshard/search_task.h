#pragma once

#include <absl/container/flat_hash_set.h>

#include "autoshard/layout_problem.h"
#include "autoshard/plan.h"
#include "target/target.h"

namespace graphshard {

struct LocalProgram;

// What the user has left to the search, beside layouts.
struct OpenChoices {
  // The devices may form any mesh.
  bool mesh = true;
  bool micro_batches = true;
  bool recomputation = true;
  bool interleaving = true;
  // A bit for each axis that may come to hold stages.
  uint32_t stage_axes = ~0U;

  bool operator==(const OpenChoices&) const = default;
};

struct SearchTask {
  // Numbers in `Program::entries`; at least one.
  std::vector<int> signatures;
  std::vector<KeyedInput> inputs;
  // What the user gave, which is kept.
  Plan fixed;
  OpenChoices open;
  // Its mesh is that of `fixed`.
  Target target;
  Hardware hardware;
  // On each device; it may be infinite.
  double most_bytes;
  bool may_choose_collectives = false;
  // Plans are judged by the time between calls that follow one another, not by that of one call.
  bool aims_at_throughput = false;
  // XLA's programs are partitioned otherwise in places: see `PartitionOptions`.
  bool is_for_xla = false;
  // Raises an Error if the back end could not write a scheduled program.
  std::function<void(const LocalProgram&, const Target&)> check_output = {};
  // Ops that a layouts file could not tell from others.
  absl::flat_hash_set<const Node*> nameless_ops = {};
  ProblemWatcher watcher = {};

  // A smaller mesh gets the first devices.
  Target target_with(const Mesh& mesh) const {
    Target other = target;
    other.mesh = mesh;
    other.devices.resize(mesh.num_devices());
    other.hosts.resize(mesh.num_devices());
    other.sites.resize(mesh.num_devices());
    return other;
  }
  // How many devices, from the first, share a host.
  int host_size() const {
    const auto in_process = static_cast<int>(std::ranges::count(target.hosts, target.hosts[0]));
    return hardware.devices_per_host > 0 ? std::min(in_process, hardware.devices_per_host)
                                         : in_process;
  }
};

}  // namespace graphshard
