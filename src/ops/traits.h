// What passes may ask of an op, beside its rule. An op's row gives these, and no pass keeps a list.
#pragma once

#include "ir/graph.h"

namespace graphshard {

enum Trait : uint32_t {
  // Each element of the result depends on the operands' elements at its place alone.
  kElementwise = 1 << 0,
  // Its result is its operand.
  kForwards = 1 << 1,
  // It looks at its operands' shapes, not at their elements.
  kReadsShape = 1 << 2,
  // It takes longer than to read its operands, or its result is much smaller.
  kReduces = 1 << 3,
  // Its result's size depends on its operands' values.
  kDataDependentSize = 1 << 4,
  kPlaceholder = 1 << 5,
  // It does nothing but fail on wrong values.
  kAsserts = 1 << 6,
  kCallsPython = 1 << 7,

  // The kernel may write its result over an operand that nothing else needs, as element-wise ones
  // do.
  kInPlace = 1 << 8,
  // Its result lies in its first operand's buffer.
  kAliasesOperand = 1 << 9,

  // An optimizer's update of whole variables, in one kernel.
  kFusedUpdate = 1 << 10,
  kTensorList = 1 << 11,
  // It works on a TensorArray or a stack, which ends with the call that made it.
  kStepResource = 1 << 12,
  // It asks a container something that does not depend on the elements' values.
  kIgnoresElements = 1 << 13,
  kLookupTable = 1 << 14,
  kReadsTable = 1 << 15,
  // It gives a table or an iterator its contents.
  kInitializes = 1 << 16,

  // Each result has as many rows as its last operand's elements pick for it.
  kSelectsRows = 1 << 17,
  // It runs a program that is no graph, and may be the whole model.
  kHoldsModel = 1 << 18,
};

// What a stateful op does beside computing its results. A stateful op that says nothing keeps its
// place among all other such ops.
enum class Effect : uint8_t {
  kDefault,
  kReadsVariables,
  kWritesVariables,
  kDrawsNumbers,
  // It runs once, on the first device; the description gives only its results' shapes.
  kRunsOnce,
  // The same, for a random op: it needs no place among the side effects.
  kDrawsOnce,
};

// When an op can raise an error at run time, running out of memory aside.
enum class Fails : uint8_t {
  kNever,
  kIfShapesDiffer,   // Only if its operands' shapes do not fit together.
  kIfSizesAreWrong,  // The same, or if an operand that gives sizes or positions is wrong.
  kIfDivisorIsZero,  // The same as kIfShapesDiffer, but integers must not be divided by 0.
  kByValues,         // Such as an index out of range.
};

// How the cost model counts an op's work.
enum class Work : uint8_t {
  kStreams,      // It reads its operands and writes its results.
  kNone,         // It touches no element.
  kGathers,      // It reads as much as it writes, however large its operands.
  kUpdatesRows,  // It touches a variable only where its other operands say.
  kProduct,
  kConvolution,
};

// Arithmetic that is slower than memory: for each element of the largest tensor, the operations of
// a product that take a CPU as long. Measured in TensorFlow 2.19, on a core with AVX2.
struct CpuCost {
  uint16_t operations = 0;
};

// The op leaves this operand in a container, which is its first operand or else its result.
struct Stores {
  int8_t operand = -1;
  bool copies = false;
};

// Made of any of the above, in any order. The defaults are those of an unknown op.
struct OpTraits {
  template <typename... Parts>
  constexpr OpTraits(Parts... parts) {  // NOLINT(google-explicit-constructor)
    (set(parts), ...);
  }

  uint32_t flags = 0;
  Effect effect = Effect::kDefault;
  Fails fails = Fails::kByValues;
  Work work = Work::kStreams;
  CpuCost cpu_cost;
  Stores stores;

 private:
  constexpr void set(Trait part) { flags |= part; }
  constexpr void set(Effect part) { effect = part; }
  constexpr void set(Fails part) { fails = part; }
  constexpr void set(Work part) { work = part; }
  constexpr void set(CpuCost part) { cpu_cost = part; }
  constexpr void set(Stores part) { stores = part; }
};

const OpTraits& traits_of(const Node& node);

inline bool has_trait(const Node& node, Trait trait) {
  return (traits_of(node).flags & trait) != 0;
}

inline Effect declared_effect(const Node& node) { return traits_of(node).effect; }

// A product of matrices, or a convolution.
inline bool is_contraction(const Node& node) {
  const Work work = traits_of(node).work;
  return work == Work::kProduct || work == Work::kConvolution;
}

inline bool draws(Effect effect) {
  return effect == Effect::kDrawsNumbers || effect == Effect::kDrawsOnce;
}

inline bool uses_variables(Effect effect) {
  return effect == Effect::kReadsVariables || effect == Effect::kWritesVariables;
}

// Of a stateful random op: whether its numbers are the same in each session.
inline bool is_seeded(const Node& node) {
  return node.attr("seed").integer() != 0 || node.attr("seed2").integer() != 0;
}

// Whether the node may fail although all shapes are right.
bool may_fail_by_values(const Node& node);

// Of an op that updates some rows of its variables: the operand that names them.
int indices_operand(const Node& node);

}  // namespace graphshard
