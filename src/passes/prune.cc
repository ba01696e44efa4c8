#include "passes/prune.h"

#include "ir/call_graph.h"
#include "ir/traversal.h"
#include "passes/rewriting.h"
#include "support/error.h"

namespace graphshard {

void prune_module(Module& module, const PassOptions& options) {
  std::vector<Node*> roots = find_kept_nodes(module.graph(), options.kept_nodes);
  if (roots.empty()) fail_usage("prune would leave nothing: name what to keep with --fetch");
  prune(module.graph(), std::move(roots));
  for (Function* function : reachable_functions(module.graph().nodes())) prune(function->body());
  remove_unreachable_functions(module);
}

}  // namespace graphshard
