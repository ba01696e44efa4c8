// A pipeline is a loop of micro-batches whose nodes lag behind one another: in iteration t, a node
// works on micro-batch t - lag. Going back by a stage takes an iteration, so each stage runs one
// forward and one backward pass in turn (1F1B), and the first holds as many micro-batches as there
// are stages.
#pragma once

#include <vector>

#include "local/program.h"

namespace graphshard {

struct Lag {
  int iterations = 0;
  bool is_weight_gradient = false;
};

// By id, for `members`, which are the loop's nodes in order and each on one stage. No other stage
// waits for a weight's gradient. With `fills_bubbles` a stage puts it off by its own number of
// iterations, and so has it left to do while the last micro-batches drain.
std::vector<Lag> find_lags(std::span<Node* const> members, const LocalProgram& program,
                           bool fills_bubbles);

}  // namespace graphshard
