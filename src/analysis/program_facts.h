#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "analysis/call_rules.h"
#include "analysis/container_table.h"
#include "analysis/program.h"
#include "graphshard/error.h"
#include "ops/rule.h"

namespace graphshard {

// Symbolic shapes, small constants and rules for a whole program. Raises an Error where shapes
// cannot fit.
class ProgramFacts {
 public:
  explicit ProgramFacts(const Program& program);

  const Program& program() const { return program_; }
  Symbols& symbols() { return symbols_; }
  const ContainerTable& containers() const { return *containers_; }

  const Facts& of(Value value) const { return facts_[number(value)]; }
  const Rule& rule(const Node& node) const { return rules_[slots(node).rule]; }
  // Whether it has an effect outside the model, or uses what lives on the first device alone.
  bool runs_once(const Node& node) const;
  // The sizes that a layout of `value` splits: for a handle, those of what it holds.
  Dims laid_out_sizes(Value value) const;

  const std::vector<Node*>& order(const Graph& region) const {
    return regions_[region.number()].order;
  }
  // Values are numbered through all regions, to index side tables.
  size_t number(Value value) const { return slots(*value.node).first_result + value.index; }
  size_t num_values() const { return facts_.size(); }

 private:
  struct NodeSlots {
    uint32_t rule = 0;
    uint32_t first_result = 0;
  };
  struct Region {
    std::vector<Node*> order;
    std::vector<NodeSlots> slots;
  };

  const NodeSlots& slots(const Node& node) const {
    return regions_[node.graph().number()].slots[node.id()];
  }
  Facts& facts(Value value) { return facts_[number(value)]; }
  std::span<Facts> results_of(Node& node);

  void lay_out(Function& function, NodeSlots& next);
  void name_inputs();
  void walk();
  void walk_region(Function& function);
  void visit(Node& node);
  void visit_loop(Node& loop);
  void visit_branches(Node& choice);
  void join_handles(const Node& owner, Value value, const Facts& a, const Facts& b, bool is_lost);
  void resolve(Facts& facts);
  void resolve_all();

  const Program& program_;
  Symbols symbols_;
  RegionTree tree_;
  Doubts doubts_;
  std::unique_ptr<ContainerTable> containers_;
  std::unique_ptr<CallRules> call_rules_;
  std::vector<Region> regions_;
  std::vector<Facts> facts_;
  std::vector<Rule> rules_;
  std::vector<const Facts*> operands_;

  // Of the current walk.
  std::optional<Error> first_error_;
  bool doubted_loop_ = false;
  bool equated_ = false;
  bool may_broadcast_ = false;
};

}  // namespace graphshard
