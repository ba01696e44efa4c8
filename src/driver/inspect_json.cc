#include <nlohmann/json.hpp>

#include "graphshard/inspect.h"

namespace graphshard {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection::Tensor, key, name, type, shape)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection::Signature, key, inputs, outputs)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection::SavedFunction, name, traces)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection::Variable, name, type, shape, bytes, device, function)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection::Function, name, nodes, arguments, results)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection::Loop, name, kind, function)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection::TpuCluster, name, function, nodes, replicas,
                                   host_nodes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection::HostLoop::Argument, enter, exit)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection::HostLoop, compile, name, condition, function,
                                   function_attrs, arguments, members)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Inspection, file, format, producer, tags, other_tags, checkpoint,
                                   assets, nodes, signatures, saved_functions, variables,
                                   unknown_ops, functions, loops, tpu_clusters, host_loops)

std::string Inspection::to_json() const {
  nlohmann::json json = *this;
  json["placeholders"] = loose_ends.inputs;
  json["unread_tensors"] = loose_ends.outputs;
  json["infeed"] = tpu_ends.inputs;
  json["likely_outputs"] = tpu_ends.outputs;
  json["variable_bytes"] = variable_bytes();
  json["ops"] = nlohmann::json::object();
  for (const auto& [op, count] : ops) json["ops"][op] = count;
  return json.dump(2, ' ', true, nlohmann::json::error_handler_t::replace);
}

}  // namespace graphshard
