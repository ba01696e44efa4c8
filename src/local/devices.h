// Which devices run a node of a local program, and which of them communicate.
#pragma once

#include <vector>

#include "local/program.h"

namespace graphshard {

// A node's device set: its place, then its axes. Without it, all devices run the node.
inline constexpr std::string_view kDevicesAttr = "_devices";
// Replica groups: places along the node's `axes`, with -1 after each group. A collective without
// them has one group of all places. A loop or a conditional with them spans the devices of each
// group, which must agree on its condition; the groups go their own ways.
inline constexpr std::string_view kGroupsAttr = "groups";
// On a node that is a step of its own, and so stands in no segment's function.
inline constexpr std::string_view kStandaloneAttr = "_standalone";
// `_each_KEY` on a standalone node lists a value of its attr KEY for each device.
inline constexpr std::string_view kEachDevicePrefix = "_each_";
// On an entry whose arguments and results may differ between devices.
inline constexpr std::string_view kPerDeviceAttr = "_per_device";

DeviceSet devices_of(const Node& node);
void set_devices(Node& node, DeviceSet devices);
// A loop or a conditional of all devices may take and give values that only some of them hold. The
// device sets of its regions' arguments and results say which.
DeviceSet devices_holding(Value value);
DeviceSet devices_taking(const Node& user, int input);
// The nodes of a step have one device set.
inline DeviceSet devices_of(const Step& step) { return devices_of(*step.nodes.front()); }

using ReplicaGroups = std::vector<std::vector<int>>;

ReplicaGroups groups_of(const Node& node, const Mesh& mesh);
// Of the largest group.
int group_size(const Node& node, const Mesh& mesh);
void set_groups(Node& node, AxisList axes, const ReplicaGroups& groups);

bool is_per_device(const LocalProgram& program);

// Puts a _SendRecv on each edge whose user runs on devices that its source does not.
void insert_transfers(LocalProgram& program);

}  // namespace graphshard
