// What `shard` writes beside the model: reports, and the file of --save-layouts.
#pragma once

#include <string>

#include "graphshard/shard.h"
#include "io/model.h"

namespace graphshard {

// Refuses a report that is neither .html nor .json, and a file that cannot be written or that would
// take the place of the output or of a file that an option names.
void check_side_paths(const ShardOptions& options, const ModelDestination& destination);

// Refuses a file that would be written over or into the model.
void check_side_files_spare(const Model& model, const ShardOptions& options);

void write_layouts(std::string_view text, const ShardOptions& options, ShardSummary& summary);

// Writes each of `options.reports`, whole or not at all, and notes them in the summary.
void write_reports(std::string json, const ShardOptions& options, ShardSummary& summary);

}  // namespace graphshard
