#pragma once

#include "passes/pass_manager.h"

namespace graphshard {

// Merges reads into `_ReadVariablesOp`s: those on one device, with the same control input or none,
// whose handle is an argument or a node without inputs. A merged read fails if any of its variables
// has no value, so this is for graphs that always run whole, on one device or with all handles
// placed.
void merge_variable_reads(Graph& graph);

// The pass, on the top level: handles by device, then their reads. Kept nodes stay, and so do all
// handles of a SavedModel, whose loader renames variables but does not look into `_VarHandlesOp`.
void merge_variables(Module& module, const PassOptions& options);

}  // namespace graphshard
