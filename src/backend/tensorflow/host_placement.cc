#include "backend/tensorflow/host_placement.h"

#include "backend/tensorflow/function_library.h"
#include "ir/call_graph.h"
#include "local/program.h"
#include "ops/traits.h"

namespace graphshard {

std::vector<std::string_view> function_attrs_of(const Node& node) {
  if (!node.may_name_functions()) return {};
  if (node.is("While")) return {"body", "cond"};
  if (node.is("Case")) return {"branches"};
  if (is_partitioned_call(node) && is_emitted_function(*called_function(node))) return {"f"};
  return {};
}

HostPlacement::HostPlacement(Module& output, const Target& target)
    : output_(output), target_(target) {
  for (int device = 0; device < target.num_devices(); ++device)
    device_numbers_[target.devices[device]] = device;
  for (int device = 0; device < target.num_devices() && target.has_gpus; ++device)
    device_numbers_.try_emplace(target.hosts[device], device);
}

HostPlacement::Contents HostPlacement::contents_of(Function& function) {
  if (const auto known = contents_.find(&function); known != contents_.end()) return known->second;
  Contents all;
  for (const Node* node : function.body().nodes()) {
    all.host_work |= !node->device().empty();
    all.host_variables |= !node->device().empty() && names_variable(*node);
    all.step_resources |= has_trait(*node, kStepResource);
    if (function_attrs_of(*node).empty()) continue;
    all.host_regions |= !node->device().empty() && !is_partitioned_call(*node);
    for (Function* region : functions_named_by(*node)) {
      const Contents inner = contents_of(*region);
      all.host_work |= inner.host_work;
      all.host_variables |= inner.host_variables;
      all.step_resources |= inner.step_resources;
      all.host_regions |= inner.host_regions;
    }
  }
  return contents_[&function] = all;
}

Function& HostPlacement::version_for(Function& function, std::string_view device) {
  const auto number = device_numbers_.find(device);
  if (number == device_numbers_.end()) return function;
  return version_for(function, number->second,
                     contents_of(function).host_regions && device != host_of(device));
}

Function& HostPlacement::explicit_version_for(Function& function, std::string_view device) {
  return version_for(function, device_numbers_.at(device), /*is_explicit=*/true);
}

std::string_view HostPlacement::host_of(std::string_view device) const {
  const auto number = device_numbers_.find(device);
  return number == device_numbers_.end() ? target_.host : target_.hosts[number->second];
}

Function& HostPlacement::version_for(Function& function, int device, bool is_explicit) {
  const Contents contents = contents_of(function);
  const bool is_own = is_explicit || contents.host_variables;
  const std::string& home = (is_own ? target_.devices : target_.hosts)[device];
  if (!is_own && (!contents.host_work || home == target_.host)) return function;
  if (Function* made = versions_[{&function, home, is_explicit}]) return *made;
  Function& copy = *output_.add_copy(function, function.name());
  for (Node* node : copy.body().nodes()) {
    if (!node->device().empty()) {
      localize(*node, device);
    } else if (is_explicit && !is_interface(*node)) {
      node->set_device(target_.devices[device]);
    }
    for (const std::string_view key : function_attrs_of(*node)) {
      const bool is_list = key == "branches";
      std::vector<FunctionRef> versions;
      // A call's function runs on the call's device without being told.
      for (Function* inner : functions_in_attr(*node, key))
        versions.push_back({version_for(*inner, device, is_explicit && key != "f").name()});
      node->set_attr(key, is_list ? attr::functions(versions) : attr::function(versions[0]));
    }
  }
  versions_[{&function, home, is_explicit}] = &copy;
  return copy;
}

void HostPlacement::localize(Node& node, int device) const {
  node.set_device(target_.hosts[device]);
  if (!names_variable(node)) return;
  // The shards of several GPUs meet on one CPU, where only their names tell them apart.
  node.set_attr("shared_name", attr::string(fmt::format(
                                   "{}/of_device_{}", node.attr("shared_name").string(), device)));
}

}  // namespace graphshard
