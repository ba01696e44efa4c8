#pragma once

#include "sharding/step_plan.h"
#include "sharding/training_state.h"

namespace graphshard {

// All that decides how a program is partitioned, and all that a layouts file can say.
struct Plan {
  Mesh mesh;           // Of all devices. No layout names the axis of its stages.
  GivenLayouts given;  // Without its `update`, which follows from the request.
  UpdateRequest update;
  StepPlan step = {};
};

}  // namespace graphshard
