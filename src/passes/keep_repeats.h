#pragma once

#include "analysis/program.h"

namespace graphshard {

// Optimizers sum a sparse gradient's equal rows through Unique, whose size the data decides. Where
// its rows only pass through element-wise ops into updates, this marks them to keep a static size:
// see ops/skipped_rows.h.
void keep_repeated_rows(const Program& program);

}  // namespace graphshard
