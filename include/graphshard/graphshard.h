// The whole library. docs/cpp.md describes it.
#pragma once

#include "graphshard/cluster.h"
#include "graphshard/error.h"
#include "graphshard/graph.h"
#include "graphshard/inspect.h"
#include "graphshard/lower.h"
#include "graphshard/op_list.h"
#include "graphshard/opt.h"
#include "graphshard/shard.h"
#include "graphshard/stablehlo.h"
