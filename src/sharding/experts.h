// A mixture of experts picks some rows for each expert, and multiplies them by that expert's slice
// of a stack of weights. If the stack is split by experts, each expert's rows are *owned* by the
// place that has its weights. The other devices run its ops on no rows, and so need none of its
// weights.
#pragma once

#include "sharding/sharded_program.h"

namespace graphshard {

// A product of picked rows and one slice of a stack.
struct ExpertProduct {
  uint32_t rows;  // The symbol of their number.
  Value stack;
  int dimension;
  int64_t index;
};

std::vector<ExpertProduct> find_expert_products(ProgramFacts& facts);

// A slice of a split stack, and the gradient for one, are partial sums in which a single place has
// a term. A split op that needs such an operand only at that place is given it as it is.
void take_sole_terms(ShardedProgram& sharded, Node& node);
// Whether all ops that take the elements of this slice do so.
bool is_needed_only_by_holder(const ShardedProgram& sharded, Value slice);

// An op that moves rows between a tensor that is split by rows, the *batch*, and tensors that are
// owned along the same axis. Tensors are numbered as in a Rule.
struct Route {
  enum class Kind : uint8_t { kPartition, kGather, kStitch, kScatter } kind;
  int batch;
  std::vector<int> owned;
  std::vector<int> indices;  // For each of those, or one for all.
};

// Nothing for an op that cannot be one, whatever its layouts.
std::optional<Route> route_of(const ProgramFacts& facts, Node& node);
// Gives the op the layouts of a route, unless those that its tensors `have` are of another kind. No
// factor is split then: the axis would have to split two.
bool split_as_route(ShardedProgram& sharded, Node& node, std::span<const LaidOutTensor> have);
bool is_routed(const ShardedProgram& sharded, const Node& node);

}  // namespace graphshard
