#pragma once

#include "analysis/container_table.h"
#include "analysis/node_inference.h"
#include "analysis/program.h"
#include "analysis/result_sets.h"
#include "graphshard/error.h"
#include "ops/rule.h"
#include "support/memo.h"

namespace graphshard {

// Symbolic shapes, small constants and rules for a whole program. Raises an Error where shapes
// cannot fit.
class ProgramFacts {
 public:
  // With `skips_dead_branches`, a conditional with a constant index has the facts of the branch
  // that it takes. They suit the program only once the other branches are gone: see
  // passes/restructure.h.
  explicit ProgramFacts(const Program& program, bool skips_dead_branches = false);
  ProgramFacts(const ProgramFacts&) = delete;
  ProgramFacts& operator=(const ProgramFacts&) = delete;

  const Program& program() const { return program_; }
  Symbols& symbols() { return symbols_; }
  const Symbols& symbols() const { return symbols_; }
  const ContainerTable& containers() const { return *containers_; }

  // Nodes that are alike mostly share their rule, and tensors their facts, so that addresses can
  // key a memo.
  const Facts& of(Value value) const { return *facts_[number(value)]; }
  const Rule& rule(const Node& node) const { return slots(node).outcome->rule; }
  bool any_is_handle(std::span<const Value> values) const {
    return std::ranges::any_of(values, [&](Value value) { return of(value).is_handle(); });
  }
  // Whether it has an effect outside the model, or uses what lives on the first device alone.
  bool runs_once(const Node& node) const;
  // Whether all its results are known numbers, so that constants can stand for it.
  bool is_folded(Node& node) const;
  // The branch that a conditional always takes, if its index is a constant.
  Function* taken_branch(const Node& conditional) const;
  // What a region's invariant argument stands for outside the region; null for any other value.
  Value outer_value(Value value) const { return slots(*value.node).outer; }
  // The sizes that a layout of `value` splits: for a handle, those of what it holds.
  const Dims& laid_out_sizes(Value value) const {
    const Facts& known = of(value);
    return known.is_handle() ? element(known.container).dims : known.dims;
  }
  // About the size of all of that.
  double total_bytes(Value value) const {
    return element_bytes(value.type()) * symbols_.estimate_elements(laid_out_sizes(value));
  }
  // What a variable, list or the like holds.
  const Facts& element(int container) const { return *elements_[container]; }

  bool has_region(const Graph& graph) const {
    return graph.number() < regions_.size() && !regions_[graph.number()].order.empty();
  }
  const std::vector<Node*>& order(const Graph& region) const {
    return regions_[region.number()].order;
  }
  // Visits each node in order, with the node whose region it is in, and then that node's regions.
  using Visitor = std::function<void(Node& node, Node* owner)>;
  void walk_nodes(std::span<const Entry> entries, const Visitor& visit) const;
  // Nodes and values are numbered through all regions, to index side tables.
  size_t number(const Node& node) const { return slots(node).number; }
  size_t num_nodes() const { return num_nodes_; }
  size_t number(Value value) const { return slots(*value.node).first_result + value.index; }
  size_t num_values() const { return facts_.size(); }

 private:
  // What inference gives for a node.
  struct Outcome {
    Rule rule;
    absl::InlinedVector<const Facts*, 1> results = {};
    mutable std::optional<bool> runs_once = {};
  };
  struct NodeSlots {
    const Outcome* outcome = nullptr;
    uint32_t first_result = 0;
    uint32_t number = 0;
    Value outer = {};
  };
  struct Region {
    std::vector<Node*> order;
    std::vector<NodeSlots> slots;
  };

  const NodeSlots& slots(const Node& node) const {
    return regions_[node.graph().number()].slots[node.id()];
  }
  const Facts* intern(const Facts& facts);
  void set(Value value, const Facts& facts) { facts_[number(value)] = intern(facts); }
  // The same, with a new symbol for each size that is not known.
  void set_and_name(Value value, Facts facts);

  void walk_nodes(Function& region, Node* owner, const Visitor& visit) const;
  void lay_out(Function& function);
  void infer_all();
  bool has_false_note() const;
  ResultNeeds& needs_in(Function& function) {
    return needs_.try_emplace(&function, function).first->second;
  }
  void name_inputs();
  void walk();
  void walk_region(Function& function);
  void note_elements();
  void visit(Node& node);
  bool make_key(const Node& node);
  const Outcome& infer(Node& node, bool has_key);
  void visit_loop(Node& loop);
  void visit_branches(Node& conditional);
  void join_handles(const Node& owner, Value value, const Facts& a, const Facts& b, bool is_lost);
  void resolve(Value value);
  void resolve_all();
  bool find_if_runs_once(const Node& node) const;

  const Program& program_;
  bool skips_dead_branches_;
  absl::node_hash_map<const Function*, ResultNeeds> needs_;
  Symbols symbols_;
  uint32_t num_input_symbols_ = 0;
  RegionTree tree_;
  Doubts doubts_;
  std::unique_ptr<ContainerTable> containers_;
  CallRules call_rules_;
  std::vector<Region> regions_;
  uint32_t num_nodes_ = 0;
  Memo<Facts> distinct_facts_;
  std::vector<const Facts*> facts_;
  std::vector<const Facts*> elements_;
  std::optional<Memo<Outcome>> outcomes_;
  const Outcome no_outcome_{};  // Of arguments, results, and nodes with regions.
  std::vector<const Facts*> operands_;
  std::vector<Facts> results_;

  // Of the current walk.
  std::optional<Error> first_error_;
  bool doubted_loop_ = false;
  bool equated_ = false;
  bool may_broadcast_ = false;
};

// For a loop whose count is known only at run time.
inline constexpr double kUnknownIterations = 64;

// How often a loop's body is taken to run.
double expected_iterations(const ProgramFacts& facts, Node& loop);

}  // namespace graphshard
