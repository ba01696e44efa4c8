#include "backend/tensorflow/admin_signatures.h"

#include "ir/builder.h"
#include "local/devices.h"
#include "support/error.h"

namespace graphshard {
namespace {

constexpr std::string_view kFreeSignature = "graphshard_free";
constexpr std::string_view kSaveSignature = "graphshard_save";

void add_admin_signature(Model& model, Signature signature) {
  if (model.find_signature(signature.key) != nullptr)
    fail("--admin-signatures would add '{}', which the model has already", signature.key);
  model.add_signature(std::move(signature));
}

Endpoint scalar_endpoint(std::string key, std::string tensor, DataType type) {
  return {std::move(key), {std::move(tensor)}, type, StaticShape::of({})};
}

}  // namespace

void add_free_signature(Model& model) {
  if (!model.saver) {
    fail("--admin-signatures needs variables that come from a checkpoint, and the model has none");
  }
  const Value freed = Builder(model.module->graph(), kFreeSignature).number(1, DataType::kBool);
  add_admin_signature(
      model,
      {std::string(kFreeSignature), {}, {scalar_endpoint("freed", freed.name(), DataType::kBool)}});
}

void fill_free_entry(LocalProgram& program) {
  std::map<std::tuple<std::string_view, std::string_view, bool>, const Node*> handles;
  for (Function* function : program.module->functions()) {
    for (const Node* node : function->body().nodes()) {
      if (!node->is("VarHandleOp")) continue;
      handles.try_emplace({node->attr("container").string(), node->attr("shared_name").string(),
                           node->has_attr(kOnceAttr)},
                          node);
    }
  }
  Function& entry = *std::ranges::find(program.entries, kFreeSignature, &Entry::key)->function;
  Builder b(entry.body());
  for (const auto& [name, handle] : handles) {
    Node* destroy =
        b.node("DestroyResourceOp", {entry.body().add_copy(*handle, handle->name())->output()});
    if (handle->has_attr(kOnceAttr)) destroy->set_attr(kOnceAttr, attr::boolean(true));
    set_devices(*destroy, devices_of(*handle));
    entry.add_control_result(destroy);
  }
}

void add_save_signature(Model& model) {
  const Saver& saver = *model.saver;
  add_admin_signature(model, {std::string(kSaveSignature),
                              {scalar_endpoint("prefix", saver.filename_tensor, DataType::kString)},
                              {scalar_endpoint("prefix", saver.save_tensor, DataType::kString)}});
}

}  // namespace graphshard
