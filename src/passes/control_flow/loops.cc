#include "passes/control_flow/loops.h"

#include "analysis/frames.h"
#include "analysis/result_sets.h"
#include "ir/diagnostics.h"
#include "ir/traversal.h"
#include "ops/traits.h"
#include "passes/control_flow/conds.h"
#include "passes/control_flow/outlining.h"
#include "passes/node_lists.h"
#include "passes/outline.h"
#include "passes/rewriting.h"

namespace graphshard {
namespace {

// One more run would change the numbers of all later calls.
bool moves_seeded_stream(Node& node) {
  return std::ranges::any_of(with_reachable_nodes({&node}), [](const Node* inner) {
    return inner->is_stateful() && draws(declared_effect(*inner)) && is_seeded(*inner);
  });
}

// A frame's nodes run for the condition, for the body, or once after the last iteration.
enum LoopPart : uint8_t { kCondition, kBody, kTail, kLoopParts };

// Turns one frame, whose inner loops are While nodes already, into a While.
class LoopOutliner {
 public:
  explicit LoopOutliner(const LoopFrame& frame)
      : frame_(frame), graph_(frame.members.front()->graph()) {
    for (Node* node : frame.members) {
      const FlowOp flow = flow_op(*node);
      if (flow == FlowOp::kExit) exits_.push_back(node);
      if (flow == FlowOp::kSwitch && skip_identities(node->input(1)).node == frame.loop_cond) {
        switches_.insert(node);
      }
    }
    for (const LoopVariable& variable : frame.variables) {
      slots_[variable.merge] = static_cast<int>(inputs_.size());
      inputs_.push_back(variable.enter);
    }
  }

  // Returns the nodes that now stand outside the frame in its place.
  std::vector<Node*> run() {
    if (exits_.empty()) return {};  // Nothing can ask for such a loop to run.
    if (frame_.loop_cond == nullptr) {
      fail_at(*exits_.front(), "its loop '{}' has no LoopCond", frame_.name);
    }
    find_parts();
    check_parts();
    Node* loop = add_while();
    std::vector<Node*> outside = copy_part(kTail, graph_, loop->outputs(), loop);
    outside.push_back(loop);
    return outside;
  }

 private:
  // Where a walk back from a part's results ends.
  bool is_boundary(const Node& node) const {
    return slots_.contains(&node) || flow_op(node) == FlowOp::kEnter || switches_.contains(&node) ||
           &node == frame_.loop_cond;
  }

  // Looks through the loop's own Switches.
  Value source_in(LoopPart part, Value value) const {
    for (; switches_.contains(value.node); value = value.node->input(0)) {
      if (part == kCondition || value.index != (part == kBody ? 1 : 0)) {
        fail_at(*value.node, "its output {} is used on the wrong side of the loop's condition",
                value.index);
      }
    }
    return value.node == frame_.loop_cond ? value.node->input(0) : value;
  }

  void find_parts() {
    std::vector<Node*> next_iterations;
    for (const LoopVariable& variable : frame_.variables) {
      next_iterations.push_back(variable.next_iteration);
      for (Node* node = variable.merge; node != variable.enter;) {
        for (Node* control : node->controls()) {
          if (flow_op(*control) != FlowOp::kEnter) {
            fail_at(*node, "a loop variable cannot wait for '{}' inside its loop", control->name());
          }
          awaited_enters_.push_back(control);
        }
        node = node->input(node->input(0).node == variable.next_iteration ? 1 : 0).node;
      }
    }
    // The condition ends in an Identity that waits for all that the Switches wait for.
    verdict_ = graph_.add_copy(*frame_.loop_cond, frame_.loop_cond->name());
    verdict_->add_input(frame_.loop_cond->input(0));
    for (Node* node : frame_.members) {
      if (node != frame_.loop_cond && !switches_.contains(node)) continue;
      for (Node* control : node->controls()) verdict_->add_control(control);
    }
    collect(kCondition, {verdict_});
    collect(kBody, next_iterations);
    collect(kTail, exits_);
  }

  void collect(LoopPart part, const std::vector<Node*>& roots) {
    std::vector<Node*>& nodes = parts_[part];
    absl::flat_hash_set<const Node*> seen;
    const auto visit = [&](Node* node) {
      if (!is_boundary(*node) && seen.insert(node).second) nodes.push_back(node);
    };
    for (Node* root : roots) visit(root);
    for (size_t next = 0; next < nodes.size();) {
      const Node* node = nodes[next++];
      for (const Value input : node->inputs()) {
        const Value source = source_in(part, input);
        if (flow_op(*source.node) == FlowOp::kEnter) add_invariant(source.node);
        if (slots_.contains(source.node) && source.index != 0) {
          fail_at(*source.node, "the value_index of a loop's Merge is not supported");
        }
        visit(source.node);
      }
      for (Node* control : node->controls()) {
        if (flow_op(*control) == FlowOp::kEnter) awaited_enters_.push_back(control);
        visit(control);
      }
    }
    std::ranges::sort(nodes, {}, &Node::id);
  }

  void add_invariant(Node* enter) {
    if (slots_.contains(enter)) return;
    if (!enter->attr("is_constant").boolean()) {
      fail_at(*enter, "it is neither constant nor used only to start a loop variable");
    }
    const auto [slot, is_new] = slot_of_invariant_.try_emplace(enter->input(0), inputs_.size());
    if (is_new) inputs_.push_back(enter);
    slots_[enter] = slot->second;
    awaited_enters_.push_back(enter);
  }

  // A node that two parts need is computed in both, and one that hangs on no Switch runs once more
  // than the body. Neither may show.
  void check_parts() const {
    absl::flat_hash_set<const Node*> seen;
    for (const std::vector<Node*>& part : parts_) {
      for (const Node* node : part) {
        const bool may_repeat =
            node->is("VarHandleOp") || (!node->is_stateful() && !node->is("StatelessWhile"));
        if (!seen.insert(node).second && !may_repeat) {
          fail_at(*node, "both the condition and the body of its loop use it, and it has state");
        }
      }
    }
    const Subgraph gated(
        reached_from({switches_.begin(), switches_.end()}, [](const Node& node, const auto& reach) {
          if (flow_op(node) == FlowOp::kExit || flow_op(node) == FlowOp::kNextIteration) return;
          for (const Use use : node.uses()) reach(*use.user);
        }));
    for (const LoopPart part : {kBody, kTail}) {
      for (Node* node : parts_[part]) {
        if (!gated.contains(node) && (has_side_effect(*node) || moves_seeded_stream(*node))) {
          fail_at(*node, "it runs whatever its loop's condition says, which does not wait for it");
        }
      }
    }
  }

  // Copies a part into `target`, where `values` stand for the loop's inputs. What waited for the
  // loop's own nodes waits for `start`, if there is one. An Exit stays, under its name.
  std::vector<Node*> copy_part(LoopPart part, Graph& target, const std::vector<Value>& values,
                               Node* start) {
    std::vector<Node*> made;
    for (Node* node : parts_[part]) {
      const FlowOp flow = flow_op(*node);
      Node* copy = flow == FlowOp::kExit ? node : target.add_copy(*node, node->name());
      if (flow == FlowOp::kLoopCond) copy->set_attr("T", attr::type(DataType::kBool));
      if (flow == FlowOp::kLoopCond || flow == FlowOp::kExit || flow == FlowOp::kNextIteration) {
        copy->set_op("Identity");
      }
      made.push_back(copies_[node] = copy);
    }
    for (Node* node : parts_[part]) {
      const std::vector<Value> inputs = mapped(node->inputs(), [&](Value input) {
        const auto [source, index] = source_in(part, input);
        return slots_.contains(source) ? values[slots_.at(source)]
                                       : copies_.at(source)->output(index);
      });
      const std::vector<Node*> controls(node->controls().begin(), node->controls().end());
      Node* copy = copies_.at(node);
      copy->set_inputs(inputs);
      copy->clear_controls();
      for (Node* control : controls) {
        Node* source = is_boundary(*control) ? start : copies_.at(control);
        if (source != nullptr) copy->add_control(source);
      }
    }
    return made;
  }

  Function& add_function(LoopPart part, std::string_view owner) {
    Function& function = add_part_function(graph_.module(), owner, part == kBody ? "body" : "cond");
    std::vector<Value> args;
    for (Node* enter : inputs_) {
      args.push_back(function.add_arg(enter->name(), crossing_type({enter, 0}))->output());
      args.back().node->set_origin(enter->origin());
    }
    copy_part(part, function.body(), args, nullptr);
    if (part == kCondition) {
      copies_.at(verdict_)->rename(frame_.loop_cond->name());
      function.add_result("go_on", copies_.at(verdict_)->output());
    }
    for (size_t i = 0; part == kBody && i < args.size(); ++i) {
      const bool varies = i < frame_.variables.size();
      function.add_result(
          "next", varies ? copies_.at(frame_.variables[i].next_iteration)->output() : args[i]);
    }
    functionalize_conds(function.body(), {});
    stateful_ |= seal_part_function(function);
    return function;
  }

  Node* add_while() {
    const std::string_view name = scope_of_name(frame_.loop_cond->name(), "while");
    const Function& condition = add_function(kCondition, name);
    const Function& body = add_function(kBody, name);
    graph_.remove(verdict_);
    Node* loop = graph_.add(name, stateful_ ? "While" : "StatelessWhile");
    std::vector<DataType> types;
    absl::flat_hash_set<const Node*> sources;
    for (Node* enter : inputs_) {
      loop->add_input(enter->input(0));
      sources.insert(enter->input(0).node);
      types.push_back(crossing_type({enter, 0}));
      awaited_enters_.push_back(enter);
    }
    for (const Node* enter : awaited_enters_) {
      Node* source = enter->input(0).node;
      if (!sources.contains(source)) loop->add_control(source);
      for (Node* control : enter->controls()) loop->add_control(control);
    }
    loop->set_attr("T", attr::types(types));
    loop->set_attr("cond", attr::function({condition.name()}));
    loop->set_attr("body", attr::function({body.name()}));
    // Without these, TensorFlow would take each result to have its initial value's shape.
    loop->set_attr("output_shapes", attr::shapes(std::vector<StaticShape>(types.size())));
    loop->set_attr("parallel_iterations", frame_.members.front()->attr("parallel_iterations"));
    loop->set_origin(frame_.loop_cond->origin());
    inherit_shared_context({&frame_.loop_cond, 1}, *loop);
    return loop;
  }

  const LoopFrame& frame_;
  Graph& graph_;
  std::vector<Node*> exits_;
  absl::flat_hash_set<Node*> switches_;
  Node* verdict_ = nullptr;
  std::vector<Node*> parts_[kLoopParts];
  std::vector<Node*> inputs_;  // An Enter for each input of the While: variables, then invariants.
  absl::flat_hash_map<const Node*, int> slots_;  // Of each variable's Merge and each invariant.
  absl::flat_hash_map<Value, int> slot_of_invariant_;
  std::vector<Node*> awaited_enters_;
  absl::flat_hash_map<const Node*, Node*> copies_;  // In the part that was copied last.
  bool stateful_ = false;
};

void check_kept_nodes(const Graph& graph, const LoopFrames& frames,
                      std::span<const std::string> kept_nodes) {
  for (const Node* node : find_kept_nodes(graph, kept_nodes)) {
    const LoopFrame* frame = frames.frame_of(*node);
    if (frame != nullptr && (frame->parent != nullptr || flow_op(*node) != FlowOp::kExit)) {
      fail_at(*node, "it must be kept, but it is inside the loop '{}'", frame->name);
    }
  }
  for (const LoopFrame& frame : frames.all()) {
    for (const Node* node : frame.members) {
      if (is_function_result(*node)) fail_at(*node, "it is inside the loop '{}'", frame.name);
    }
  }
}

// A While runs whole, where TensorFlow runs only the part of a frame that the fetches need. What
// goes to a stack or a TensorArray for a gradient's sake ends with the step, and so does no harm.
void check_unneeded_effects(const Graph& graph, const LoopFrames& frames,
                            std::span<const std::string> kept_nodes) {
  if (kept_nodes.empty() || frames.all().empty()) return;
  const std::vector<int> needs = number_by_need(graph, find_kept_nodes(graph, kept_nodes));
  std::vector<Node*> next_iterations;
  for (const LoopFrame& frame : frames.all()) {
    if (frame.loop_cond == nullptr || needs[frame.loop_cond->id()] == 0) continue;
    for (const LoopVariable& variable : frame.variables) {
      next_iterations.push_back(variable.next_iteration);
    }
  }
  for (const Node* node : needed_in_order(graph, next_iterations)) {
    if (needs[node->id()] == 0 && has_side_effect(*node) && !has_trait(*node, kStepResource)) {
      fail_at(*node, "nothing that is kept needs it, but a While would run it: run prune first");
    }
  }
}

}  // namespace

void functionalize_loops(Graph& graph, std::span<const std::string> kept_nodes) {
  const LoopFrames frames(graph);
  check_kept_nodes(graph, frames, kept_nodes);
  check_unneeded_effects(graph, frames, kept_nodes);
  // What inner loops left in each frame.
  std::vector<std::vector<Node*>> added(frames.all().size());
  for (auto frame = frames.all().rbegin(); frame != frames.all().rend(); ++frame) {
    std::vector<Node*> doomed = std::move(added[frame->index]);
    for (Node* node : frame->members) {
      if (flow_op(*node) != FlowOp::kExit) doomed.push_back(node);
    }
    const std::vector<Node*> outside = LoopOutliner(*frame).run();
    for (Node* node : doomed) graph.remove(node);
    if (frame->parent == nullptr) continue;
    std::vector<Node*>& siblings = added[frame->parent->index];
    siblings.insert(siblings.end(), outside.begin(), outside.end());
  }
}

}  // namespace graphshard
