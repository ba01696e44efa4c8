#include "ir/operation_table.h"

#include "ir/module.h"
#include "support/wire.h"

namespace graphshard {
namespace {

constexpr uint32_t kAttrField = 5;
// Longer attrs are weights or lists, which seldom repeat and are not worth reading to find out.
constexpr size_t kLongestSharedAttrs = 512;
constexpr size_t kLongestSharedValue = 64;
// Each shared step copies the attrs before it.
constexpr size_t kMostSharedAttrs = 16;

}  // namespace

Operation* OperationTable::make(std::string_view op) {
  Arena& arena = module_.arena();
  const OpSignature* signature = module_.find_op(op);
  return arena.make(
      Operation(arena, signature != nullptr ? signature->name : arena.copy(op), signature));
}

Operation* OperationTable::find(const Recipe& recipe) const {
  const auto found = shared_.find(recipe);
  return found == shared_.end() ? nullptr : found->second;
}

Operation* OperationTable::share(const Recipe& recipe, Operation* made) {
  made->is_shared = true;
  shared_.emplace(recipe, made);
  return made;
}

std::string_view OperationTable::kept_key(std::string_view key) {
  return *keys_.lazy_emplace(key,
                             [&](const auto& make_key) { make_key(module_.arena().copy(key)); });
}

Operation* OperationTable::read(std::string_view op, std::string_view attr_fields) {
  const bool is_short = attr_fields.size() <= kLongestSharedAttrs;
  if (Operation* known = is_short ? find({nullptr, op, attr_fields}) : nullptr) return known;
  Operation* made = make(op);
  size_t count = 0;
  for (WireReader in(attr_fields); in.next();) ++count;
  made->attrs.reserve(module_.arena(), count);
  for (WireReader in(attr_fields); in.next();) {
    if (in.field() != kAttrField) continue;
    const Attr attr = decode_attr_entry(in.bytes());
    made->set_attr(attr.key, attr.value);  // As in any protobuf map, the last for a key wins.
  }
  return is_short && made->signature != nullptr ? share({nullptr, made->op, attr_fields}, made)
                                                : made;
}

Operation* OperationTable::with_op(Operation& operation, std::string_view op) {
  Operation* made = operation.is_shared ? operation.copy_to(module_.arena(), 0) : &operation;
  made->signature = module_.find_op(op);
  made->op = made->signature != nullptr ? made->signature->name : module_.arena().copy(op);
  made->types_known = false;
  return made;
}

Operation* OperationTable::with_attr(Operation& operation, std::string_view key, AttrValue value,
                                     bool copies_value) {
  const bool stays_shared = operation.is_shared && value.bytes().size() <= kLongestSharedValue &&
                            operation.attrs.size() < kMostSharedAttrs;
  if (Operation* known = stays_shared ? find({&operation, key, value.bytes()}) : nullptr)
    return known;
  key = kept_key(key);
  if (copies_value) value = AttrValue(module_.arena().copy(value.bytes()));
  Operation* made = operation.is_shared ? operation.copy_to(module_.arena(), 1) : &operation;
  made->set_attr(key, value);
  return stays_shared ? share({&operation, key, value.bytes()}, made) : made;
}

Operation* OperationTable::without_attr(Operation& operation, std::string_view key) {
  const bool stays_shared = operation.is_shared && operation.attrs.size() < kMostSharedAttrs;
  if (Operation* known = stays_shared ? find({&operation, key, {}, true}) : nullptr) return known;
  Operation* made = operation.is_shared ? operation.copy_to(module_.arena(), 0) : &operation;
  made->remove_attr(key);
  return stays_shared ? share({&operation, kept_key(key), {}, true}, made) : made;
}

}  // namespace graphshard
