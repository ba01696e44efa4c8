#include "emit/target.h"

#include <set>

#include "ir/device_name.h"
#include "support/error.h"
#include "support/text.h"

namespace graphshard {

Target Target::parse(Mesh mesh, std::string_view text) {
  Target target{std::move(mesh), {}, {}};
  if (text == "cpu" || text == "gpu") {
    for (int i = 0; i < target.num_devices(); ++i) {
      target.devices.push_back(fmt::format("/device:{}:{}", text == "cpu" ? "CPU" : "GPU", i));
    }
  } else {
    for (const std::string_view name : split(text, ',')) target.devices.emplace_back(trim(name));
  }
  std::set<std::string> seen;
  for (std::string& device : target.devices) {
    std::optional<DeviceName> name = DeviceName::parse(device);
    if (!name || name->type.empty() || name->id < 0) {
      fail_usage(
          "--devices takes cpu, gpu or names such as /job:worker/task:0/device:CPU:0, not '{}'",
          device);
    }
    device = name->to_string();
    // A variable's shards have one name, and are told apart by their devices.
    if (!seen.insert(device).second) fail_usage("--devices names {} twice", device);
    target.has_gpus |= name->type == "GPU";
    if (name->type != "CPU") name->id = 0;
    name->type = "CPU";
    if (target.host.empty()) target.host = name->to_string();
  }
  if (std::ssize(target.devices) != target.num_devices()) {
    fail_usage("the mesh {} has {} devices, but --devices names {}", target.mesh.to_string(),
               target.num_devices(), target.devices.size());
  }
  return target;
}

}  // namespace graphshard
