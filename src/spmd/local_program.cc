#include "spmd/local_program.h"

namespace graphshard {

void register_local_ops(Module& module) {
  register_loop_op(module);
  register_op(module, kShardIndexOp, {}, "index:T");
  for (const std::string_view op : {kAllReduceOp, kAllGatherOp, kPermuteOp}) {
    register_op(module, op, {"input:T"}, "output:T");
  }
  for (const std::string_view op : {kReduceScatterOp, kAllToAllOp}) {
    register_op(module, op, {"input:T", "sizes:Tsizes"}, "output:T");
  }
}

bool is_exchange(const Node& node) {
  return node.op().starts_with('_') &&
         (node.is(kAllReduceOp) || node.is(kAllGatherOp) || node.is(kReduceScatterOp) ||
          node.is(kAllToAllOp) || node.is(kPermuteOp));
}

}  // namespace graphshard
