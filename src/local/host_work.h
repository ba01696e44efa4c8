// Which nodes of a local program do not run on their own device.
#pragma once

#include <vector>

#include "local/schedule.h"

namespace graphshard {

// On a node that runs on the CPU of its device's process.
inline constexpr std::string_view kOnHostAttr = "_on_host";
// On a node that runs where the inputs arrive, for each device in turn.
inline constexpr std::string_view kAtSourceAttr = "_at_source";
// On an argument of a loop of micro-batches: an input of the entry, which stays where it arrived.
inline constexpr std::string_view kStreamedAttr = "_streamed";
// On a node that runs once, or at the source, if that is on the first GPU and not on its host.
inline constexpr std::string_view kOnFirstGpuAttr = "_on_first_gpu";
// On a node whose results are a few integers in host memory, whatever they are made of.
inline constexpr std::string_view kGivesSizesAttr = "_gives_sizes";

// For GPUs: marks what must run on a host, and with it all that shares a resource with that. The
// other nodes that run once go to the first GPU. The back end places arithmetic on sizes.
void mark_host_work(LocalProgram& program);

// An op that makes a few integers or booleans of a few.
bool is_size_arithmetic(const Node& node);

// Has a loop of micro-batches in an entry take only each device's slices of the inputs, as it needs
// them. It then spans the devices.
void stream_inputs(Node& loop);

// Gives the slicing of inputs, and of what runs once, steps of its own: only slices then travel.
// A function's arguments count as inputs only if it is an entry.
void slice_at_source(std::vector<Step>& steps, bool is_entry);

}  // namespace graphshard
