#pragma once

#include <string>

namespace graphshard {

// A standard plan, with its estimate, to set beside the plan that was made.
struct ComparedPlan {
  std::string name;
  std::string mesh;
  std::string flags;  // As a user would give them.
  double seconds = 0;
  double bytes = 0;  // On the fullest device.
  bool fits = true;
};

}  // namespace graphshard
