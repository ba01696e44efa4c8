#include "local/fusion.h"

#include "ops/traits.h"

namespace graphshard {
namespace {

bool takes_in_operands(Use use) {
  const Node& user = *use.user;
  return use.is_control() || has_trait(user, kReadsShape) || has_trait(user, kElementwise) ||
         (has_trait(user, kReduces) && traits_of(user).work == Work::kStreams);
}

}  // namespace

void discount_fused_tensors(LocalProgram& program) {
  const auto spare = [&](const Node* node, double bytes) {
    if (const auto found = program.work.find(node); found != program.work.end())
      found->second.bytes = std::max(found->second.bytes - bytes, 0.0);
  };
  for (Function* region : regions_in(program)) {
    for (Node* node : region->body().nodes()) {
      if (!has_trait(*node, kElementwise) || !std::ranges::all_of(node->uses(), takes_in_operands))
        continue;
      const std::vector<Use> readers =
          filtered(data_uses(*node), [](Use use) { return !has_trait(*use.user, kReadsShape); });
      // Several readers would each repeat its work.
      if (readers.size() != 1) continue;
      const double bytes = program.bytes_of(node->output()).value_or(0);
      spare(node, bytes);
      spare(readers[0].user, bytes);
    }
  }
}

}  // namespace graphshard
