#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "local/program.h"

namespace graphshard {

// The op, the axes and the replica groups. Collectives with the same key can share a step.
using FusionKey = std::tuple<std::string_view, uint32_t, std::string_view>;
FusionKey fusion_key(const Node& node);

// Whether a loop or a conditional has something in it that the devices must do together.
bool spans_devices(const Node& owner);

// Whether it is a loop of micro-batches whose body is tasks.
bool is_pipeline(const Node& loop);

// Nodes that are made anew wherever they are needed, rather than passed around.
bool is_rematerialized(const Node& node);

// All but arguments, results and nodes that are rematerialized.
bool is_in_a_step(const Node& node);
Step::Kind step_kind(const Node& node);
// A round is a segment, then collectives, then joint nodes. So many rounds must lie between a node
// and one that needs it.
inline int rounds_between(Step::Kind source, Step::Kind user) {
  return source != Step::Kind::kSegment && user != Step::Kind::kJoint ? 1 : 0;
}

// Gives each region its steps. Collectives wait as long as they can without making more rounds,
// which fuses the gradients' sums; so does work that depends on no collective, which keeps it with
// the layer that needs it. A function whose collectives are in buckets goes by their rounds
// instead.
void schedule(LocalProgram& program);

}  // namespace graphshard
