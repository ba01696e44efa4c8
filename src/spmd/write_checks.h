#pragma once

#include "spmd/local_region.h"

namespace graphshard {

// A scatter stops at a bad index with the earlier rows written, and on one device sooner than on
// another. So what would make a write fail is checked before it, by nodes that change nothing.
//
// `write` has just been partitioned. Returns false if it may fail even so: it then does on all
// devices alike, and before it has changed anything.
bool check_before_write(LocalRegion& region, Node& write);

}  // namespace graphshard
