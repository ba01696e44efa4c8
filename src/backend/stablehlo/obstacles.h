// Which nodes of a local program XLA can run, and what to say of the others.
#pragma once

#include <absl/container/flat_hash_set.h>

#include "local/program.h"

namespace graphshard::hlo {

struct Translation;

// The op's row, or that of a node with which graphshard counts a seeded op's draws. Else null.
const Translation* translation_of(const Node& node);

// Of a signature, the nodes that only spell an assertion's message. Of the initialiser, also all
// that XLA cannot run, and what needs that.
absl::flat_hash_set<const Node*> nodes_to_leave_out(const Entry& entry);

// Raises an Error that names every op of a signature that XLA cannot run.
void refuse_obstacles(const LocalProgram& program);

// The --feed that takes the place of this node, as a line for an error.
std::string advice_for(const Node& node);

}  // namespace graphshard::hlo
