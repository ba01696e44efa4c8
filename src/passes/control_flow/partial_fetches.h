// TensorFlow runs only the part of a loop or a conditional that a fetch needs, but a region runs
// whole. So nodes may share a region only if the same results may bring them about.
#pragma once

#include <vector>

#include "analysis/result_sets.h"

namespace graphshard {

// Turns the If, Case and While nodes whose side effects hang on single outputs into Switch and
// Merge, as TensorFlow does. A TF1 graph with TF2's control flow has such nodes.
void expose_partial_effects(Function& entry);

// Makes several loops of a TF1 loop whose exits bring different side effects. It is an error if
// the loops would not be independent.
void split_loops_by_effects(Function& entry);

// For each node, by id, the results that need all side effects and inputs that the node needs.
// Only those may have it run.
std::vector<ResultSets::Set> results_that_may_run(Function& entry);

}  // namespace graphshard
