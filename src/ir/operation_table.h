#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <string_view>

#include "ir/operation.h"
#include "support/hash.h"

namespace graphshard {

class Module;

// Hands out a module's operations, so that nodes that are read or made in the same way share one.
// A change to a shared operation gives another, and leaves it as it is.
class OperationTable {
 public:
  explicit OperationTable(Module& module) : module_(module) {}

  // `attr_fields` is a stretch of a NodeDef that has all its attrs; it must live as long as the
  // module.
  Operation* read(std::string_view op, std::string_view attr_fields);
  Operation* without_attrs(std::string_view op) { return read(op, {}); }

  Operation* with_op(Operation& operation, std::string_view op);
  // With `copies_value`, the value's bytes need not outlive the call.
  Operation* with_attr(Operation& operation, std::string_view key, AttrValue value,
                       bool copies_value);
  Operation* without_attr(Operation& operation, std::string_view key);

 private:
  // An op and its encoded attrs, or an attr and its new value.
  struct Recipe {
    const Operation* changed;  // Null for the former.
    std::string_view name;
    std::string_view bytes;
    bool removes = false;

    bool operator==(const Recipe&) const = default;
  };
  struct RecipeHash {
    size_t operator()(const Recipe& recipe) const {
      return hash_bytes(recipe.bytes,
                        hash_bytes(recipe.name, reinterpret_cast<uintptr_t>(recipe.changed)));
    }
  };

  Operation* make(std::string_view op);
  Operation* find(const Recipe& recipe) const;
  Operation* share(const Recipe& recipe, Operation* made);
  std::string_view kept_key(std::string_view key);

  Module& module_;
  absl::flat_hash_map<Recipe, Operation*, RecipeHash> shared_;
  absl::flat_hash_set<std::string_view, BytesHash> keys_;
};

}  // namespace graphshard
