#pragma once

#include <absl/container/flat_hash_map.h>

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
// The same for a function that nothing else names: its nodes move, and it leaves the library.
std::vector<Node*> inline_only_call(Node& call);

// Leads an IdentityN's users past it, and keeps their order. Grappler drops a control edge that an
// IdentityN's input implies, and then that input if only control edges need it.
void bypass_identity_list(Node& list);

// Inlining can grow a graph exponentially in the depth of its calls, so it stops here.
inline constexpr size_t kMostInlinedNodes = 2'000'000;

// What inlining would make of some nodes and of all that they reach. Recursion is an error.
class InliningCost {
 public:
  explicit InliningCost(std::span<Node* const> nodes);

  // With every function copied for each use. Saturates.
  size_t total_nodes() const { return total_nodes_; }
  // Whether a function is called in several places, and its own calls multiply without measure.
  bool is_explosive(const Function& function) const;
  // The least that inlining it adds: a call whose op is a function's name cannot stay a call.
  size_t fewest_nodes(const Function& function) const;

 private:
  struct Size {
    size_t inlined = 0;
    size_t written = 0;  // Along its longest chain of calls.
    size_t direct = 0;   // With only the calls inlined whose op is the function's name.
    int depth = 0;
    int callers = 0;
  };
  Size measure(std::span<Node* const> nodes);

  absl::flat_hash_map<const Function*, Size> sizes_;
  size_t total_nodes_;
};

// The pass: inlines every plain call in every graph, except functions marked `_noinline` and those
// that XLA is to compile.
void inline_functions(Module& module, const PassOptions& options);

}  // namespace graphshard
