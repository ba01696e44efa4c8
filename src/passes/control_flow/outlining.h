// What making a While and making an If have in common.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "ir/module.h"

namespace graphshard {

// Whether running `node` matters even if nothing reads its outputs.
bool has_side_effect(const Node& node);

// "a/b" of "a/b/c"; `fallback` for a name without a scope.
std::string_view scope_of_name(std::string_view name, std::string_view fallback);

// A new function for the part `role` of the node called `owner`.
Function& add_part_function(Module& module, std::string_view owner, std::string_view role);

// Makes the side effects of a finished body its control results. Returns whether it is stateful.
bool seal_part_function(Function& function);

// Gives a new If or While the device and cluster that all of `members` agree on, and lets
// TensorFlow lower it again.
void inherit_shared_context(std::span<Node* const> members, Node& node);

}  // namespace graphshard
