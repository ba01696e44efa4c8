#pragma once

#include <absl/container/flat_hash_set.h>

#include <string_view>

#include "ir/operation.h"
#include "support/hash.h"

namespace graphshard {

class Module;

// How a shared operation was made: from an op and its encoded attrs, or by a change to one attr.
struct OperationRecipe {
  const Operation* changed;  // Null for the former.
  std::string_view name;
  std::string_view bytes;
  bool removes = false;
  Operation* made = nullptr;

  bool operator==(const OperationRecipe& other) const {
    return changed == other.changed && removes == other.removes && name == other.name &&
           bytes == other.bytes;
  }
};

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
  // It must have the attr.
  Operation* without_attr(Operation& operation, std::string_view key);

 private:
  // With its hash, so that growing the table reads no recipe.
  struct Listed {
    explicit Listed(const OperationRecipe& listed);

    const OperationRecipe* recipe;
    uint64_t hash;

    bool operator==(const Listed& other) const {
      return hash == other.hash && *recipe == *other.recipe;
    }
  };
  struct ListedHash {
    size_t operator()(const Listed& listed) const { return listed.hash; }
  };

  const OperationRecipe* find(const OperationRecipe& recipe) const;
  Operation* find_change(Operation& operation, const OperationRecipe& recipe);
  Operation* share(OperationRecipe recipe, Operation* made);
  std::string_view kept_key(std::string_view key);

  Module& module_;
  absl::flat_hash_set<Listed, ListedHash> recipes_;
  absl::flat_hash_set<std::string_view, BytesHash> keys_;
};

}  // namespace graphshard
