#include "model/endpoints.h"

#include <absl/strings/escaping.h>

#include <nlohmann/json.hpp>

#include "ir/call_graph.h"
#include "model/folder_boundary.h"
#include "model/object_graph.h"
#include "support/files.h"
#include "support/wire.h"

namespace graphshard {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr int kDeepestWrapper = 8;
constexpr std::string_view kKerasSignature = "_default_save_signature";

// A call that computes all of a signature. Operands and results go by the signature's keys.
struct Call {
  Node* node = nullptr;
  std::map<int, std::string> inputs = {};
  std::map<int, std::string> outputs = {};
};

using KeyedValues = std::vector<std::pair<std::string, Value>>;

// None unless one call takes all the inputs and gives all the outputs.
std::optional<Call> call_between(const KeyedValues& inputs, const KeyedValues& outputs) {
  Call call;
  for (auto [key, value] : outputs) {
    for (int step = 0; value && step < kDeepestWrapper && value.node->is("Identity"); ++step)
      value = value.node->input(0);
    if (!value || (call.node != nullptr && call.node != value.node)) return std::nullopt;
    call.node = value.node;
    call.outputs[value.index] = key;
  }
  if (call.node == nullptr || !is_partitioned_call(*call.node)) return std::nullopt;
  for (const auto& [key, value] : inputs) {
    const auto operand = std::ranges::find(call.node->inputs(), value);
    if (operand == call.node->inputs().end()) return std::nullopt;
    call.inputs[static_cast<int>(operand - call.node->inputs().begin())] = key;
  }
  return call;
}

std::optional<Call> outermost_call(const Graph& graph, const Signature& signature) {
  const auto values_of = [&](const std::vector<Endpoint>& ends) {
    return mapped(ends, [&](const Endpoint& end) {
      return std::pair(end.key,
                       end.tensors.size() == 1 ? graph.find_tensor(end.tensors[0]) : Value());
    });
  };
  return call_between(values_of(signature.inputs), values_of(signature.outputs));
}

std::optional<Call> call_within(Function& wrapper, const Call& outer) {
  KeyedValues inputs;
  KeyedValues outputs;
  for (const auto& [position, key] : outer.inputs) {
    if (position >= std::ssize(wrapper.args())) return std::nullopt;
    inputs.emplace_back(key, wrapper.args()[position]->output());
  }
  for (const auto& [position, key] : outer.outputs) {
    if (position >= std::ssize(wrapper.results())) return std::nullopt;
    outputs.emplace_back(key, wrapper.results()[position]->input(0));
  }
  std::optional<Call> inner = call_between(inputs, outputs);
  const auto is_other_effect = [&](const Node* result) {
    return result->controls()[0] != inner->node;
  };
  if (inner && std::ranges::any_of(wrapper.control_results(), is_other_effect)) inner.reset();
  return inner;
}

// None if the keys leave a gap.
std::optional<std::vector<std::string>> in_order(const std::map<int, std::string>& keys) {
  if (!keys.empty() && keys.rbegin()->first >= std::ssize(keys)) return std::nullopt;
  return mapped(keys, [](const auto& each) { return each.second; });
}

std::string base64(std::string_view bytes) {
  return absl::Base64Escape({bytes.data(), bytes.size()});
}

// Keras 2 names a signature's outputs after these layers. Only its metadata has their order.
Json keras_output_layers(const Model& model) {
  const std::filesystem::path file = model.folder / "keras_metadata.pb";
  if (!FolderBoundary(model.folder).holds(file)) return {};
  try {
    const std::string_view root = first_bytes_field(map_file(file, model.module->arena()), 1);
    const Json metadata = Json::parse(bytes_field(root, 5));
    return metadata.at("config").at("output_layers");
  } catch (const std::exception&) {
    return {};  // The model may have no such layers, and nothing else needs this file.
  }
}

class Describer {
 public:
  explicit Describer(const Model& model) : model_(model), objects_(model.object_graph) {
    for (const size_t id : objects_.saved_functions()) {
      for (const ConcreteFunction& trace : objects_.traces_of(objects_.objects()[id]))
        traces_.emplace(trace.name, std::pair(id, trace));
    }
  }

  void describe(const Signature& signature, WireWriter& texts) const {
    std::optional<Call> call = outermost_call(model_.module->graph(), signature);
    for (int depth = 0; call && depth < kDeepestWrapper; ++depth) {
      Function& callee = *called_function(*call->node);
      const auto inputs = in_order(call->inputs);
      const auto outputs = in_order(call->outputs);
      if (!inputs || !outputs) return;
      const auto [first, last] = traces_.equal_range(callee.name());
      for (auto found = first; found != last; ++found) {
        Json endpoint = endpoint_of(found->second.first, found->second.second);
        endpoint.update({{"signature", signature.key}, {"inputs", *inputs}, {"outputs", *outputs}});
        texts.bytes(1, endpoint.dump(-1, ' ', false, Json::error_handler_t::replace));
      }
      call = call_within(callee, *call);
    }
  }

 private:
  static Json function_of(const SavedObject& function, const ConcreteFunction& trace) {
    const uint32_t spec_field = function.kind == SavedObject::Kind::kFunction ? 2 : 4;
    return {{"spec", base64(bytes_field(function.details, spec_field))},
            {"trace", base64(trace.message)}};
  }

  Json endpoint_of(size_t id, const ConcreteFunction& trace) const {
    Json endpoint = {{"version", kVersion},
                     {"name", objects_.path(id)},
                     {"function", function_of(objects_.objects()[id], trace)}};
    const SavedObject* model_call = objects_.find("__call__");
    if (objects_.path(id) != kKerasSignature || model_call == nullptr) return endpoint;
    for (const ConcreteFunction& each : objects_.traces_of(*model_call)) {
      if (each.has_true_argument) continue;
      endpoint["keras_call"] = function_of(*model_call, each);
      endpoint["keras_output_layers"] = keras_output_layers(model_);
      break;
    }
    return endpoint;
  }

  const Model& model_;
  const ObjectGraph objects_;
  // By library name, with the object that has it.
  std::multimap<std::string_view, std::pair<size_t, ConcreteFunction>> traces_;
};

}  // namespace

std::optional<Collection> describe_endpoints(const Model& model) {
  if (model.object_graph.empty()) return std::nullopt;
  const Describer describer(model);
  WireWriter texts;
  for (const Signature& signature : model.signatures) describer.describe(signature, texts);
  if (texts.view().empty()) return std::nullopt;
  constexpr uint32_t kBytesList = 2;
  return Collection{"graphshard_endpoints", WireWriter().bytes(kBytesList, texts.view()).take()};
}

}  // namespace graphshard
