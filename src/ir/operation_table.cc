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

OperationTable::Listed::Listed(const OperationRecipe& listed)
    : recipe(&listed),
      hash(hash_bytes(listed.bytes,
                      hash_bytes(listed.name, reinterpret_cast<uintptr_t>(listed.changed)))) {}

const OperationRecipe* OperationTable::find(const OperationRecipe& recipe) const {
  const auto found = recipes_.find(Listed(recipe));
  return found == recipes_.end() ? nullptr : found->recipe;
}

Operation* OperationTable::find_change(Operation& operation, const OperationRecipe& recipe) {
  if (operation.last_change != nullptr && *operation.last_change == recipe)
    return operation.last_change->made;
  const OperationRecipe* known = find(recipe);
  if (known == nullptr) return nullptr;
  // A scratch module's recipes die before the operations that it borrows.
  if (operation.arena == &module_.arena()) operation.last_change = known;
  return known->made;
}

Operation* OperationTable::share(OperationRecipe recipe, Operation* made) {
  made->is_shared = true;
  recipe.made = made;
  recipes_.insert(Listed(*module_.arena().make(recipe)));
  return made;
}

std::string_view OperationTable::kept_key(std::string_view key) {
  return *keys_.lazy_emplace(key,
                             [&](const auto& make_key) { make_key(module_.arena().copy(key)); });
}

Operation* OperationTable::read(std::string_view op, std::string_view attr_fields) {
  const bool is_short = attr_fields.size() <= kLongestSharedAttrs;
  OperationRecipe recipe{nullptr, op, attr_fields};
  if (const OperationRecipe* known = is_short ? find(recipe) : nullptr) return known->made;
  Operation* made = with_op(*module_.arena().make(Operation(module_.arena(), {}, nullptr)), op);
  size_t count = 0;
  for (WireReader in(attr_fields); in.next();) ++count;
  made->attrs.reserve(module_.arena(), count);
  for (WireReader in(attr_fields); in.next();) {
    if (in.field() != kAttrField) continue;
    const Attr attr = decode_attr_entry(in.bytes());
    // As in any protobuf map, the last for a key wins. A kept key is likelier to be in the cache.
    made->set_attr(kept_key(attr.key), attr.value);
  }
  recipe.name = made->op;
  return is_short && made->signature != nullptr ? share(recipe, made) : made;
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
  OperationRecipe recipe{&operation, key, value.bytes()};
  if (Operation* known = stays_shared ? find_change(operation, recipe) : nullptr) return known;
  recipe.name = kept_key(key);
  if (copies_value) recipe.bytes = module_.arena().copy(value.bytes());
  Operation* made = operation.is_shared ? operation.copy_to(module_.arena(), 1) : &operation;
  made->set_attr(recipe.name, AttrValue(recipe.bytes));
  return stays_shared ? share(recipe, made) : made;
}

Operation* OperationTable::without_attr(Operation& operation, std::string_view key) {
  const bool stays_shared = operation.is_shared && operation.attrs.size() < kMostSharedAttrs;
  OperationRecipe recipe{&operation, key, {}, true};
  if (Operation* known = stays_shared ? find_change(operation, recipe) : nullptr) return known;
  recipe.name = operation.find_attr(key)->key;
  Operation* made = operation.is_shared ? operation.copy_to(module_.arena(), 0) : &operation;
  made->remove_attr(key);
  return stays_shared ? share(recipe, made) : made;
}

}  // namespace graphshard
