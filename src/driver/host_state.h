#pragma once

#include "model/edits/entry_points.h"
#include "sharding/import/user_layouts.h"

namespace graphshard {

// Splits the tables that the user's layouts name, and notes what tables and strings take: as much
// as the checkpoint, the constants and the files that fill them.
void place_host_state(Program& program, const Model& model, std::span<const EntryPoint> entries,
                      UserLayouts& layouts, const Mesh& mesh);

}  // namespace graphshard
