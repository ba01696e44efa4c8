#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "passes/pass_manager.h"

namespace graphshard {

struct CopiedBody {
  std::vector<Node*> nodes;
  std::vector<Value> results;
  std::vector<Node*> effects;  // The function's control outputs.
};

// Copies a function's body into `caller`'s graph, reading `args`, under the scope `prefix`. The
// copies inherit the caller's device and name it in their origin. Those that no other copy feeds
// wait for `gate`, if there is one. `attrs` give the values of the body's placeholders.
CopiedBody copy_body(Function& function, const Node& caller, std::span<const Value> args,
                     std::string_view prefix, Node* gate, std::span<const Attr> attrs = {});

// Replaces a plain call by its function's body. The body starts after the call's inputs, and the
// node that takes the call's name ends after the body's side effects. Returns the copies.
std::vector<Node*> inline_call(Node& call);

// Inlining can grow a graph exponentially in the depth of its calls, so it stops here.
inline constexpr size_t kMostInlinedNodes = 2'000'000;

// The number of nodes that `nodes` come to with every function that they reach copied for each use.
// Saturates. Recursion is an error.
size_t inlined_size(std::span<Node* const> nodes);

// The pass: inlines every plain call in every graph, except functions marked `_noinline`.
void inline_functions(Module& module, const PassOptions& options);

}  // namespace graphshard
