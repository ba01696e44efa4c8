// The devices at hand, and what a node or a group of nodes demands of its device.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "ir/device_name.h"
#include "ir/graph.h"

namespace graphshard {

// Names are numbers in a DeviceSet, where 0 leaves everything open.
struct DeviceDemand {
  int requested = 0;  // Always as specific as `resource`.
  int resource = 0;   // Where a resource is to be made; no resource edge overrides that.
  uint32_t types = ~uint32_t{0};  // A bit for each device type that has all the kernels.
  int preferred_type = -1;
};

class DeviceSet {
 public:
  // A device that names no job, replica or task is in /job:localhost/replica:0/task:0.
  DeviceSet(std::span<const std::string> devices, bool soft_placement);

  bool is_soft() const { return soft_; }
  bool has_only_cpus() const { return types_.size() == 1 && cpu_types() != 0; }
  uint32_t cpu_types() const;
  std::string_view spelling(int device) const { return devices_[device].spelling; }

  // An error if the node's device is malformed, or no device type has its kernel.
  DeviceDemand demand_of(const Node& node);
  // None if no device can meet both.
  std::optional<DeviceDemand> combine(const DeviceDemand& a, const DeviceDemand& b);
  // The same, where `user` takes a resource of `owner` and gives up a request that does not fit.
  std::optional<DeviceDemand> combine_across_resource(const DeviceDemand& owner, DeviceDemand user);
  // The devices that meet `demand`, best first. Valid until the next call.
  const std::vector<int>& candidates(const DeviceDemand& demand);

  // "on /device:CPU:0, with kernels for CPU".
  std::string describe(const DeviceDemand& demand) const;
  std::string list() const;

 private:
  struct Device {
    std::string spelling;
    DeviceName name;
    int type;
  };

  int number_of(const DeviceName& name);
  std::optional<int> combine_names(int a, int b, bool soft);
  std::vector<int> matching(const DeviceName& name, const DeviceDemand& demand) const;

  bool soft_;
  std::vector<std::string> types_;  // Best first.
  std::vector<Device> devices_;     // Best first.
  std::deque<DeviceName> names_ = {DeviceName()};
  absl::flat_hash_map<std::string, int> numbers_ = {{"", 0}};
  absl::flat_hash_map<std::tuple<int, int, uint32_t, int>, std::vector<int>> candidates_;
};

}  // namespace graphshard
