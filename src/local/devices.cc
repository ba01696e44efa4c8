#include "local/devices.h"

#include <numeric>

#include "ir/builder.h"

namespace graphshard {

DeviceSet devices_of(const Node& node) {
  if (!node.has_attr(kDevicesAttr)) return {};
  const std::vector<int64_t> numbers = node.attr(kDevicesAttr).integers();
  return {AxisList::of({numbers.begin() + 1, numbers.end()}), static_cast<int>(numbers[0])};
}

void set_devices(Node& node, DeviceSet devices) {
  if (devices.axes.empty()) return node.remove_attr(kDevicesAttr);
  std::vector<int64_t> numbers = devices.axes.to_vector();
  numbers.insert(numbers.begin(), devices.place);
  node.set_attr(kDevicesAttr, attr::integers(numbers));
}

DeviceSet devices_holding(Value value) {
  const Node& node = *value.node;
  if (!has_regions(node) || node.has_attr(kDevicesAttr)) return devices_of(node);
  return devices_of(*regions_of(node)[0]->results()[value.index]);
}

DeviceSet devices_taking(const Node& user, int input) {
  const int arg = has_regions(user) ? input - operand_for_arg(user, 0) : -1;
  if (arg < 0 || user.has_attr(kDevicesAttr)) return devices_of(user);
  return devices_of(*regions_of(user)[0]->args()[arg]);
}

ReplicaGroups groups_of(const Node& node, const Mesh& mesh) {
  ReplicaGroups groups(1);
  if (!node.has_attr(kGroupsAttr)) {
    groups[0].resize(mesh.num_shards(axes_of(node)));
    std::iota(groups[0].begin(), groups[0].end(), 0);
  }
  for (const int64_t place : node.attr(kGroupsAttr).integers())
    place < 0 ? groups.push_back({}) : groups.back().push_back(static_cast<int>(place));
  std::erase(groups, std::vector<int>());
  return groups;
}

int group_size(const Node& node, const Mesh& mesh) {
  if (!node.has_attr(kGroupsAttr)) return mesh.num_shards(axes_of(node));
  return static_cast<int>(std::ranges::max(mapped(groups_of(node, mesh), std::ranges::size)));
}

void set_groups(Node& node, AxisList axes, const ReplicaGroups& groups) {
  std::vector<int64_t> places;
  for (const std::vector<int>& group : groups) {
    places.insert(places.end(), group.begin(), group.end());
    places.push_back(-1);
  }
  node.set_attr("axes", attr::integers(axes.to_vector()));
  node.set_attr(kGroupsAttr, attr::integers(places));
}

bool is_per_device(const LocalProgram& program) {
  return std::any_of(program.entries.begin(), program.entries.end(), [](const Entry& entry) {
    return entry.function->attr(kPerDeviceAttr).boolean();
  });
}

void insert_transfers(LocalProgram& program) {
  for (Function* region : regions_in(program)) {
    absl::flat_hash_map<std::tuple<Value, uint32_t, int>, Value> received;
    for (Node* user : region->body().nodes()) {
      for (int i = 0; i < user->num_inputs() && !user->is(kSendRecvOp); ++i) {
        const Value sent = user->input(i);
        const DeviceSet from = devices_holding(sent);
        const DeviceSet to = devices_taking(*user, i);
        if (from.includes(to)) continue;
        Value& value = received[{sent, to.axes.key(), to.place}];
        if (!value) {
          value = Builder(region->body(), sent.node->name())
                      .op(kSendRecvOp, {sent},
                          {{"axes", attr::integers(from.axes.to_vector())},
                           {"source", attr::integer(from.place)}});
          set_devices(*value.node, to);
          program.give_shape(value, sent);
          if (const std::optional<double> bytes = program.bytes_of(sent))
            value.node->set_attr(kBytesAttr, attr::integer(std::llround(std::min(*bytes, 1e18))));
        }
        user->set_input(i, value);
      }
    }
  }
}

}  // namespace graphshard
