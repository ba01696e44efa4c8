// Rewrites that need a program's shapes, and give it a form that splits better. Each returns
// whether it changed anything. The facts are then stale.
#pragma once

#include "analysis/program_facts.h"

namespace graphshard {

// Leaves a conditional whose index is a constant with the branch that it takes.
bool prune_dead_branches(const ProgramFacts& facts);

// Models work sizes out in floats, as in `cast(height * width / area, int32)`. Where all the
// numbers are known, this puts a constant in the cast's place.
bool fold_real_sizes(const ProgramFacts& facts);

// Attention often folds [batch, heads] into one dimension for its products, where a split of the
// heads is no split of that dimension. This keeps the two apart.
bool unfold_heads(ProgramFacts& facts);

// `take_along_axis` flattens all other dimensions for its gather, as when beams are put in a new
// order. This gathers with those dimensions as they were, so that any of them may be split.
bool unflatten_gathers(const ProgramFacts& facts);

// Once an op has taken or updated rows of a variable, TensorFlow copies all of it for each read. So
// where rows are updated, they are also gathered from the variable, and not from a read as in
// Keras 3. Where a table is only read, and whole too, as a tied embedding is, they are gathered
// from a read.
bool avoid_table_copies(const ProgramFacts& facts);

// Runs those, and leaves the facts of the program that they make.
void restructure(const Program& program, std::optional<ProgramFacts>& facts);

}  // namespace graphshard
