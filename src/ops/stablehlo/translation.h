// How an op is written in StableHLO. Each file here has the rows for the ops of one family of
// rules.
#pragma once

#include <variant>

#include "ir/graph.h"
#include "stablehlo/item.h"

namespace graphshard::hlo {

// What a translation works with: one node, for lanes whose operands have one shape.
class Op {
 public:
  Op(const Node& own, Code& text) : node(own), code(text) {}
  virtual ~Op() = default;

  int size() const { return node.num_inputs(); }
  AttrValue attr(std::string_view key) const { return node.attr(key); }
  bool flag(std::string_view key) const { return attr(key).boolean(); }
  DataType type(int result = 0) const { return node.output_types()[result]; }

  // With its padding, if it has any.
  virtual Item item(int operand) = 0;
  Tensor operator[](int operand) { return tensor_of(item(operand)); }
  // The operands from `first` on, without the last `left_out`.
  Tensors all(int first = 0, int left_out = 0);
  // The place of the operand that the op's signature calls so, or -1.
  int place_of(std::string_view name) const;
  Shape integers(int operand) { return integers_of((*this)[operand]); }
  int64_t integer(int operand) { return static_cast<int64_t>(real_of_scalar((*this)[operand])); }

  // The call fails unless all elements hold.
  virtual void require(X holds, std::string_view message) = 0;
  // Of `indices`, whose last dimension has a place for each of `limits`.
  void require_in_range(X indices, const Shape& limits);
  // The same for an update, whose indices then come as int64. Those that are to be skipped lie
  // outside.
  Tensor places_to_update(X indices, const Shape& limits);
  Tensor without_repeats(X places);
  // Under `jit_compile` a gather clamps an index that is out of range, and an update drops it.
  bool takes_any_index() const { return node.has_attr("_compiled"); }
  // False once something has failed.
  virtual Tensor is_sound() = 0;

  // State lies in slots: that of a variable, of what this node makes, or of a count of draws.
  virtual int own_slot() = 0;
  virtual int counter_slot(std::string_view name) = 0;
  virtual Item state(int slot) = 0;
  virtual void set_state(int slot, Item value) = 0;
  virtual bool has_value(int slot) = 0;
  virtual bool outlives_call(int slot) = 0;
  // Counts the names that gradients of TensorArrays go by, from 1.
  virtual int gradient_number(std::string_view source) = 0;
  // A key for unseeded ops: the same on all devices, and another in each process that loads them.
  virtual Tensor entropy() = 0;

  int slot(int operand);
  // A variable's value, with its padding and without.
  Item held_by(int operand);
  Tensor read(int operand) { return tensor_of(held_by(operand)); }
  // A call that has failed writes nothing more.
  void write(int operand, X value);
  // For a value that `is_sound` has guarded already.
  void write_guarded(int operand, X value);

  const Node& node;
  Code& code;

 private:
  static Tensor tensor_of(const Item& item);
};

struct Translation {
  using Write = std::variant<std::string_view, Tensor (*)(X), Tensor (*)(X, X), Tensor (*)(Op&),
                             Tensors (*)(Op&), Items (*)(Op&), void (*)(Op&)>;

  std::string_view ops;  // Separated by spaces.
  // A name is that of StableHLO's op on elements. One that gives items takes its operands with
  // their padding, for all lanes at once.
  Write write;

  bool takes_padding() const { return std::holds_alternative<Items (*)(Op&)>(write); }
  Items apply(Op& op) const;
};

using Translations = std::vector<Translation>;

// Null if there is none.
const Translation* find_translation(const Node& node);
// In order of name.
std::vector<std::string_view> translated_ops();

Translations container_translations();
Translations contraction_translations();
Translations elementwise_translations();
Translations image_translations();
Translations indexing_translations();
Translations normalization_translations();
Translations random_translations();
Translations reduction_translations();
Translations shape_translations();
Translations slicing_translations();
Translations variable_translations();
Translations window_translations();

// What several families need.
Tensor with_strided_slice(Op& c, X x, X update);
// Each element combined with those before it.
Tensor running(std::string_view op, X x, int dimension);
// For each element of a vector, the first place that has its value.
Tensor first_places(X x);
Items add_containers(Op& c);
Items zeros_like_container(Op& c);

}  // namespace graphshard::hlo
