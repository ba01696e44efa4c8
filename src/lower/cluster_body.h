// A cluster's function, brought into the form from which its replicas are emitted: no calls, and
// control flow as While, If and Case nodes whose functions, the regions, belong to one node each.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <vector>

#include "ir/module.h"

namespace graphshard {

bool is_region_owner(const Node& node);
// A While's condition and body, or the branches.
std::vector<Function*> owned_regions(const Node& owner);
void set_owned_regions(Node& owner, const std::vector<Function*>& regions);
// The owner's input that its regions get as their first argument.
inline int first_region_input(const Node& owner) { return owner.is("While") ? 0 : 1; }

// The core that a node of a ClusterBody runs on, or `kHostPlace`.
int place_of(const Node& node);
void set_place(Node& node, int place);

// The type of the variable that the node changes; kInvalid if it changes none.
DataType written_type(const Node& node);

class ClusterBody {
 public:
  // Rewrites `function`, which nothing else may use.
  ClusterBody(Function& function, int cores);

  Function& root() const { return *regions_.back(); }
  // Each comes after those inside it.
  const std::vector<Function*>& regions() const { return regions_; }

  // What a value is another name for, in its own region or one around it, as of the last `tidy`.
  Value source_of(Value value) const;
  // Says that an argument of the root has the value of a Const outside.
  void bind_constant(const Node& arg, Value constant) { operands_[&arg] = constant; }

  // Removes what neither results nor side effects need, and orders the side effects.
  void tidy();

 private:
  void prepare(Function& region, int place);
  void place_nodes(Function& region, int place) const;
  void adopt_regions(Node& owner);
  void note_operands(const Node& owner);
  void tidy_region(Function& region);
  bool has_effect(const Node& node) const;

  int cores_;
  std::vector<Function*> regions_;
  // For the arguments of regions: the owner's operand, or null where a loop changes it.
  absl::flat_hash_map<const Node*, Value> operands_;
};

// On a TPU a replica's side effects happen one after another. This orders those that the edges of
// `region` leave open, so that all replicas settle them alike: a variable is read before it
// changes.
void order_effects(Function& region, const ClusterBody& body);

}  // namespace graphshard
