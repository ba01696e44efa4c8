#include "cost/model_work.h"

#include "sharding/op_work.h"
#include "target/peak.h"

namespace graphshard {

double seconds_at_peak(ProgramFacts& facts, Function& region, const Hardware& hardware) {
  constexpr double kMostSeconds = 1e30;
  const Mesh one_device({});
  double seconds = 0;
  for (Node* node : facts.order(region.body())) {
    if (has_regions(*node)) {
      double slowest = 0;
      for (Function* inner : regions_of(*node))
        slowest = std::max(slowest, seconds_at_peak(facts, *inner, hardware));
      seconds += slowest * (node->is(kLoopOp) ? expected_iterations(facts, *node) : 1);
    } else if (!is_function_arg(*node) && !is_function_result(*node)) {
      const OpWork work = work_of(facts, *node, {}, one_device);
      if (work.operations > 0) seconds += work.operations / peak_flops(hardware, work.is_half);
    }
  }
  return std::min(seconds, kMostSeconds);
}

}  // namespace graphshard
