#include "io/references.h"

namespace graphshard {

std::vector<std::string> nodes_named_by(const Model& model) {
  std::vector<std::string> names;
  const auto add = [&](std::string_view tensor) {
    if (!tensor.empty()) names.emplace_back(split_tensor_name(tensor).first);
  };
  for (const Signature& signature : model.signatures) {
    for (const auto* endpoints : {&signature.inputs, &signature.outputs}) {
      for (const Endpoint& endpoint : *endpoints) {
        for (const std::string& tensor : endpoint.tensors) add(tensor);
      }
    }
  }
  if (model.saver) {
    add(model.saver->filename_tensor);
    add(model.saver->save_tensor);
    add(model.saver->restore_op);
  }
  add(model.init_op());
  for (const Asset& asset : model.all_assets()) add(asset.tensor);
  return names;
}

}  // namespace graphshard
