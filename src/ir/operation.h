#pragma once

#include <cstdint>
#include <string_view>

#include "ir/attr.h"
#include "ir/op_signature.h"
#include "support/arena.h"

namespace graphshard {

struct OperationRecipe;

// An op with its attrs. A model has far fewer of these than nodes, so nodes that are alike share
// one, and what follows from it is worked out once. Only `Node` and `OperationTable` change one.
struct Operation {
  Operation(Arena& home, std::string_view name, const OpSignature* known)
      : op(name), signature(known), arena(&home) {}

  static uint64_t bit_of(std::string_view key) {
    return uint64_t{1} << (key.empty() ? 0 : 7 * key.size() + static_cast<uint8_t>(key.back())) %
                              64;
  }
  // Inline, so that comparing with a constant key takes no call.
  [[gnu::always_inline]] const Attr* find_attr(std::string_view key) const {
    if ((key_bits & bit_of(key)) == 0) return nullptr;
    for (const Attr& attr : attrs) {
      if (attr.key == key) return &attr;
    }
    return nullptr;
  }
  // The bytes must live as long as the arena.
  void set_attr(std::string_view key, AttrValue value);
  void remove_attr(std::string_view key);
  // It is not shared, and has room for `more_attrs`.
  Operation* copy_to(Arena& home, size_t more_attrs) const;

  std::string_view op;
  const OpSignature* signature;  // Null for a call by name, and for an unknown op.
  ArenaVector<DataType> output_types;
  bool types_known = false;
  bool is_shared = false;  // Then it never changes again. One without a signature never is.
  bool may_name_functions = false;
  uint64_t key_bits = 0;  // Most questions are for an attr that is not there.
  ArenaVector<Attr> attrs;
  Arena* arena;
  // The last change that was asked of a shared one. The next node tends to ask the same.
  const OperationRecipe* last_change = nullptr;
};

}  // namespace graphshard
