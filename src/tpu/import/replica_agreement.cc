#include "tpu/import/replica_agreement.h"

#include "ir/call_graph.h"
#include "tpu/import/replica_collectives.h"
#include "tpu/import/tpu_devices.h"

namespace graphshard {
namespace {

bool only_reads_variable(const Node& node) {
  return node.is("ReadVariableOp") || node.op().starts_with("ResourceGather") ||
         node.is("VariableShape") || node.is("VarIsInitializedOp");
}

}  // namespace

ReplicaAgreement::ReplicaAgreement(const ClusterBody& body, int replicas,
                                   const std::vector<Node*>& differing, Agreement kind)
    : body_(body), replicas_(replicas), kind_(kind) {
  for (Function* region : body.regions()) {
    for (int i = 0; i < std::ssize(region->results()); ++i)
      result_numbers_[region->results()[i]] = i;
    for (Node* node : region->body().nodes()) {
      if (is_region_owner(*node)) {
        for (const Function* inner : owned_regions(*node)) owners_[inner] = node;
      } else if (differs_by_itself(*node)) {
        mark_all_of(*node);
      }
    }
  }
  for (Node* arg : differing) mark(arg->output());
  while (!pending_.empty()) {
    const Value value = pending_.back();
    pending_.pop_back();
    for (const Use use : uses_of(value)) follow(use);
  }
}

bool ReplicaAgreement::reduces_over_all(const Node& node) const {
  const auto source_of = [&](Value value) { return body_.source_of(value); };
  return (node.is("CrossReplicaSum") || node.is("XlaAllReduce")) &&
         read_groups(node, source_of, replicas_).size() == 1;
}

bool ReplicaAgreement::differs_by_itself(const Node& node) const {
  if (is_interface(node) || only_reads_variable(node)) return false;
  if (kind_ == Agreement::kPossible) return is_replica_id(node) || is_random_op(node);
  if (is_replica_collective(node)) return !reduces_over_all(node);
  if (written_type(node) != DataType::kInvalid) return place_of(node) == kHostPlace;
  return node.is_stateful() || is_replica_id(node) || !functions_named_by(node).empty();
}

void ReplicaAgreement::mark(Value value) {
  if (differing_.insert(value).second) pending_.push_back(value);
}

// Its results differ, and so does whatever it may change.
void ReplicaAgreement::mark_all_of(Node& node) {
  for (const Value output : node.outputs()) {
    if (!is_function_arg(node) || output.type() != DataType::kResource) mark(output);
  }
  if (is_region_owner(node)) {
    for (Function* region : owned_regions(node)) {
      if (!apart_.insert(region).second) continue;
      for (Node* inner : region->body().nodes()) mark_all_of(*inner);
    }
  } else if (!only_reads_variable(node) && !is_function_result(node)) {
    for (const Value input : node.inputs()) {
      if (input.type() == DataType::kResource) mark(body_.source_of(input));
    }
  }
}

void ReplicaAgreement::mark_carried(Node& owner, int input) {
  for (Function* region : owned_regions(owner))
    mark(region->args()[input - first_region_input(owner)]->output());
  if (owner.is("While")) mark(owner.output(input));
}

void ReplicaAgreement::follow(Use use) {
  Node& user = *use.user;
  if (is_function_result(user)) {
    const Function* region = user.graph().function();
    Node* owner = owner_of(*region);
    if (owner == nullptr) return;
    const int number = result_numbers_.at(&user);
    if (!owner->is("While")) return mark(owner->output(number));
    return owned_regions(*owner)[0] == region ? mark_all_of(*owner) : mark_carried(*owner, number);
  }
  if (is_region_owner(user) && use.input >= first_region_input(user))
    return mark_carried(user, use.input);
  if (user.is("IdentityN")) return mark(user.output(use.input));
  if (kind_ == Agreement::kPossible && is_replica_collective(user)) return;
  if (!reduces_over_all(user)) mark_all_of(user);
}

}  // namespace graphshard
