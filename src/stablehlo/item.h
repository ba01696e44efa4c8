// What a value of the local program becomes: a tensor, or a container of tensors.
#pragma once

#include "stablehlo/primitives.h"

namespace graphshard::hlo {

struct Item {
  enum class Kind : uint8_t {
    // Nothing that a run can read: a string, or the elements of a list that has none yet.
    kAbsent,
    kTensor,
    // `tensor` is its length. Its part has each tensor of the elements stacked, `capacity` deep.
    kList,
    // `tensor` says whether it has its parts.
    kOptional,
    // Of the state in `slot`.
    kHandle,
  };

  Item() = default;
  Item(Tensor value)  // NOLINT(google-explicit-constructor)
      : kind(Kind::kTensor), tensor(std::move(value)) {}
  static Item handle(int slot, int part = 0);
  static Item list(Tensor length, int64_t capacity);
  static Item list(Tensor length, int64_t capacity, Item elements);

  bool is(Kind other) const { return kind == other; }
  bool has_tensor() const { return !is(Kind::kAbsent) && !is(Kind::kHandle); }

  Kind kind = Kind::kAbsent;
  // Within a list, its `known` and `unpadded` are those of each element.
  Tensor tensor;
  std::vector<Item> parts;
  // A branch gives it in place of what only another branch has.
  bool is_stand_in = false;

  int64_t capacity = 0;
  // No run makes the list longer. Its data may make it shorter if `may_be_shorter`.
  int64_t longest = 0;
  bool may_be_shorter = false;
  // Of a TensorArray: a write past its end makes it longer.
  bool grows = false;
  // Each micro-batch leaves one element, whose shape is that of its own lanes.
  bool is_by_micro_batch = false;
  // The elements' shape as the list was made, with -1 for an open size. Empty for an open rank.
  ByLane<Literal> declared;

  int slot = 0;
  // Of a TensorArray: 0 for its elements, or the part that holds one of their gradients.
  int part = 0;
};

using Items = std::vector<Item>;

// `change` also gets the number of lists around the tensor.
Item with_each_tensor(Item item, const std::function<Tensor(X, int)>& change, int depth = 0);
Tensors tensors_in(const Items& items);

// The tensor without its padding. Raises Diverges if the lanes' shapes differ.
Tensor unpadded(X x);

// What some lanes give for a value.
struct Offer {
  const Item* item;
  const Lanes* lanes;
};

// A *form* is an item whose tensors have no statements. This one can hold each offer, and knows
// what they agree on. Raises Unsupported if a lane may get two shapes.
Item common_form(Code& code, const std::vector<Offer>& offers, int depth = 0);
// Whether `common_form` has learnt nothing new.
bool is_same_form(const Item& a, const Item& b);
// The item's tensors, padded as the form's are. Zeros stand for what it lacks.
Item conformed(const Item& item, const Item& form);
// The form, with new names for its tensors.
Item renamed(const Item& form);

}  // namespace graphshard::hlo
