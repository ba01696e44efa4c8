#pragma once

#include <vector>

#include "sharding/op_work.h"
#include "sharding/reshard_plan.h"
#include "target/hardware.h"
#include "target/target.h"

namespace graphshard {

// Of a collective of the local program.
ReshardStep::Kind kind_of_collective(const Node& node);

// The time of single ops and collectives, on the device that has most to do. The search and the
// estimate both take their prices from here.
class CostModel {
 public:
  // `hosts` has a number for each device, which those of one process share.
  CostModel(Hardware hardware, const Mesh& mesh, const std::vector<int>& hosts,
            bool uses_collective_ops = false);
  CostModel(Hardware hardware, const Target& target);

  const Hardware& hardware() const { return hardware_; }
  const Mesh& mesh() const { return mesh_; }
  bool uses_collective_ops() const { return uses_collective_ops_; }

  double seconds(const OpWork& work) const { return hardware_.seconds(work); }

  // Collectives that travel together pay the latency once, so it stands apart.
  struct CollectiveCost {
    double latency = 0;
    double transfer = 0;
  };
  // Each device gives the collective `bytes`.
  CollectiveCost collective(ReshardStep::Kind kind, AxisList axes, double bytes) const;
  // Each device of `to` gets `bytes` from its counterpart in `from`.
  CollectiveCost transfer(DeviceSet from, DeviceSet to, double bytes) const;
  // `bytes` are those of the whole tensor.
  CollectiveCost reshard(const Dims& sizes, double bytes, const Layout& from,
                         const Layout& to) const;
  // How many of the devices along `axes` read one copy of a tensor that they all have.
  double sharers(AxisList axes) const;

 private:
  // The devices along some axes, where they lie on most hosts.
  struct Group {
    double devices = 1;
    double hosts = 1;
    double latency = 0;
    double peers = 0;  // To which a GPU sends a copy, over all levels.
  };

  Group group_along(AxisList axes) const;

  Hardware hardware_;
  const Mesh& mesh_;
  bool uses_collective_ops_;
  std::vector<int> hosts_;     // By device.
  std::vector<Group> groups_;  // By the mask of the axes.
};

}  // namespace graphshard
