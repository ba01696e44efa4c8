#include "tpu/pipeline.h"

#include "ir/call_graph.h"
#include "passes/functionalize.h"
#include "passes/isolate_calls.h"
#include "passes/lower_control_flow.h"
#include "passes/merge_variables.h"
#include "tpu/build_replicate_ops.h"
#include "tpu/encapsulate.h"
#include "tpu/extract_outside_compilation.h"
#include "tpu/replicate_op.h"
#include "tpu/reshard_loop_variables.h"

namespace graphshard {
namespace {

// XLA takes no Switch or Merge, while the host's loops must keep theirs.
void functionalize_clusters(Module& module) {
  for (Function* function : reachable_functions(find_replicate_ops(module.graph()))) {
    functionalize(function->body());
  }
}

}  // namespace

void run_tpu_pipeline(Module& module, const PassOptions& options) {
  lower_control_flow(module, options);
  encapsulate_clusters(module.graph());
  build_replicate_ops(module.graph());
  isolate_calls(module, options);
  functionalize_clusters(module);
  extract_outside_compilation(module);
  reshard_loop_variables(module);
  merge_variables(module, options);
}

}  // namespace graphshard
