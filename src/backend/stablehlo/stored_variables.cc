#include "backend/stablehlo/stored_variables.h"

#include "ir/diagnostics.h"
#include "model/edits/entry_points.h"
#include "ops/traits.h"

namespace graphshard::hlo {
namespace {

int variable_that_gets(Value value) {
  for (const Use use : uses_of(value)) {
    Node& user = *use.user;
    if (user.is("AssignVariableOp")) return variable_number(*user.input(0).node);
    if (!has_trait(user, kForwards)) continue;
    if (const int variable = variable_that_gets(user.output()); variable >= 0) return variable;
  }
  return -1;
}

std::vector<std::string_view> strings_in(const Node& restore, int operand) {
  const AttrValue value = restore.input(operand).node->attr("value");
  if (!value.present() || value.tensor().shape().num_elements() != restore.num_outputs())
    fail_at(restore, "--emit stablehlo needs the checkpoint's keys to be constants");
  return value.tensor().strings();
}

}  // namespace

std::vector<StoredTensor> stored_tensors(const Program& program) {
  const auto entry = std::ranges::find_if(program.entries, [](const Entry& each) {
    return !each.is_signature && each.key == kRestoreEntry;
  });
  std::vector<StoredTensor> stored;
  if (entry == program.entries.end()) return stored;
  for (Node* node : region_order(*entry->function)) {
    if (!node->is("RestoreV2")) continue;
    const std::vector<std::string_view> keys = strings_in(*node, 1);
    const std::vector<std::string_view> slices = strings_in(*node, 2);
    for (const Value tensor : node->outputs())
      stored.push_back({std::string(keys[tensor.index]), std::string(slices[tensor.index]),
                        variable_that_gets(tensor)});
  }
  return stored;
}

}  // namespace graphshard::hlo
