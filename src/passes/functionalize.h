#pragma once

#include <span>
#include <string>

#include "passes/pass_manager.h"

namespace graphshard {

// Turns TF1's control flow into If, Case and While nodes, each with functions of its own. Reference
// variables that it touches must have been converted.
//
// Every Merge and Exit leaves an Identity of its name. A value that one If computes in a branch and
// a later If uses in the same branch, as gradients do, is a FakeParam in the other branches: a
// tensor of no meaning and no particular shape, which nothing reads.
void functionalize(Graph& graph, std::span<const std::string> kept_nodes = {});

// The same for an entry, of which a caller may fetch only some results: no If or While comes to
// hold a side effect that one of its users did not need.
void functionalize_entry(Function& entry);

// The pass: the same on every graph, after converting the reference variables where it must.
void functionalize_module(Module& module, const PassOptions& options);

}  // namespace graphshard
