#pragma once

#include <span>
#include <string>

#include "passes/pass_manager.h"

namespace graphshard {

// Makes a variable's declared shape unknown where it cannot be trusted: a scalar shape on the old
// `Variable` op, or an Assign that may change it. The conversion below does this too, but sees only
// the assignments of its own graph: call this first on a graph that is about to be cut into parts.
void relax_variable_shapes(Graph& graph);

// Turns Variable, VariableV2 and TemporaryVariable nodes into VarHandleOps of the same names, and
// the ops on them into their resource twins. Each consumer of a variable's value gets a read of its
// own, which happens when the consumer could run, as a reference is read.
//
// At the top level, an Identity of a variable still gives the value under its name. So does an
// assignment that is among `kept_nodes`, or any if there are none.
void convert_reference_variables(Graph& graph, std::span<const std::string> kept_nodes = {});

// The pass: the same on every graph.
void use_resource_variables(Module& module, const PassOptions& options);

}  // namespace graphshard
