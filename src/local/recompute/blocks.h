// Cuts a forward pass into *blocks*. What crosses from one to the next is kept, so the backward
// pass needs the other activations of only one block at a time.
#pragma once

#include <span>
#include <vector>

namespace graphshard {

// A buffer that the forward pass fills. Times are places in its order.
struct Activation {
  int made;
  int last_read;  // By the forward pass.
  double bytes;
  bool is_wanted;  // By the backward pass.
  // What that needs beside it while it uses it: gradients, and its kernel's scratch.
  double working_bytes = 0;
};

// Where each block of the nodes from `begin` to `end` ends. `activations` are theirs, in order. It
// seeks the lowest peak, with `in_flight` runs of the forward pass waiting for their gradients.
std::vector<int> ends_of_blocks(std::span<const Activation> activations, int begin, int end,
                                double in_flight);

}  // namespace graphshard
