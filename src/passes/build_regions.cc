#include "ir/builder.h"
#include "ir/call_graph.h"
#include "ir/diagnostics.h"
#include "ir/verifier.h"
#include "passes/compiled_calls.h"
#include "passes/control_flow/conds.h"
#include "passes/functional_ops.h"
#include "passes/functionalize.h"
#include "passes/gpu_implementations.h"
#include "passes/inline.h"
#include "passes/reference_variables.h"
#include "passes/rewriting.h"
#include "passes/tidy.h"
#include "passes/unfuse.h"

namespace graphshard {
namespace {

constexpr int kDeepestNesting = 200;

// How often each function is named, or more. One that is named once need not be copied to be
// inlined.
class Mentions {
 public:
  // Counts these nodes, and those of each function that is named for the first time.
  void add(std::vector<Node*> nodes) {
    std::vector<Function*> unseen;
    while (true) {
      for (const Node* node : nodes) {
        if (!node->may_name_functions()) continue;
        for (Function* named : functions_named_by(*node)) {
          if (counts_[named]++ == 0) unseen.push_back(named);
        }
      }
      if (unseen.empty()) return;
      nodes = unseen.back()->body().nodes();
      unseen.pop_back();
    }
  }

  bool is_named_once(const Function& function) const { return value_or(counts_, &function) == 1; }

 private:
  absl::flat_hash_map<const Function*, int> counts_;
};

class RegionBuilder {
 public:
  // Without `mentions`, every function stays as it is.
  RegionBuilder(Function& entry, Mentions* mentions, std::span<Function* const> for_gpus = {})
      : module_(entry.module()),
        cost_(entry.body().nodes()),
        mentions_(mentions),
        for_gpus_(for_gpus) {}

  void run(Function& entry) {
    const bool outlines = has_v1_control_flow(entry.body());
    const std::vector<Function*> known = outlines ? module_.functions() : std::vector<Function*>();
    modernize(entry, /*is_entry=*/true);
    if (outlines) {
      for (const Function* function : module_.functions()) outlined_from_entry_.insert(function);
      for (const Function* function : known) outlined_from_entry_.erase(function);
    }
    build(entry, 0);
  }

 private:
  void note_copies(const std::vector<Node*>& nodes) {
    if (mentions_ != nullptr) mentions_->add(nodes);
  }

  // The region of a TPU cluster runs on TensorFlow's kernels.
  bool keeps_compilation() const { return mentions_ != nullptr; }

  void modernize(Function& function, bool is_entry = false) {
    if (!modernized_.insert(&function).second) return;
    Graph& body = function.body();
    verify_nodes(body);
    const size_t made_before = body.id_limit();
    convert_reference_variables(body);
    is_entry ? functionalize_entry(function) : functionalize(body);
    unfuse_ops(body);
    if (body.id_limit() != made_before) note_copies(body.nodes());
  }

  void build(Function& region, int depth) {
    std::vector<Node*> pending;
    const auto add = [&](const std::vector<Node*>& nodes) {
      for (Node* node : nodes) {
        if (node->may_name_functions()) pending.push_back(node);
      }
    };
    add(region.body().nodes());
    CompiledCalls calls;
    // These wait until all others are inlined, which brings forward functions and gradients
    // together.
    std::vector<Node*> undecided;
    absl::flat_hash_set<const Node*> decided;
    for (size_t i = 0; i < pending.size() || !undecided.empty(); ++i) {
      if (i == pending.size()) {
        choose_implementations(undecided);
        decided.insert(undecided.begin(), undecided.end());
        add(std::exchange(undecided, {}));
      }
      Node& node = *pending[i];
      if (is_batcher(node)) become_plain_call(node);
      const std::string_view op = functional_op(node);
      const bool nests = !op.empty();
      if (nests && depth == kDeepestNesting) {
        fail_at(node, "control flow is nested more than {} deep", kDeepestNesting);
      }
      if (op == "While") {
        pending.push_back(make_loop(node, depth));
      } else if (nests) {
        make_branches(node, depth);
      } else if (has_choice(node) && !decided.contains(&node)) {
        undecided.push_back(&node);
      } else if (Function* callee = called_function(node)) {
        const auto compiled = keeps_compilation() ? calls.begin(node) : CompiledCalls::Call();
        if (stays_a_call(node, *callee)) {
          set_compiled(node, compiled.mark);
          continue;
        }
        node.remove_attr(kCompiledAttr);
        const std::vector<Node*> inlined = expand(node, *callee);
        calls.mark(compiled, inlined);
        add(inlined);
      }
    }
    calls.pin_random_ops(region.body());
  }

  // XLA compiles the function that is named.
  bool has_choice(const Node& node) const {
    Function* callee = for_gpus_.empty() ? nullptr : called_function(node);
    return callee != nullptr && is_one_implementation(*callee) &&
           compilation_within(node) == Compiled::kNo;
  }

  void choose_implementations(std::span<Node* const> calls) {
    const std::vector<Node*> changed = call_gpu_implementations(calls, for_gpus_);
    // Twice, so that inlining leaves each function for the calls that are yet to choose it.
    note_copies(changed);
    note_copies(changed);
  }

  // Returns the nodes that take the call's place.
  std::vector<Node*> expand(Node& call, Function& callee) {
    modernize(callee);
    inlined_nodes_ += callee.body().size();
    if (std::max(inlined_nodes_, cost_.fewest_nodes(callee)) > kMostInlinedNodes)
      fail_at(call, "with its calls inlined, the model has more than {} nodes", kMostInlinedNodes);
    // A function that is passed as an attr is named anew wherever the callee uses it.
    const bool passes_functions = functions_named_by(call).size() > 1;
    if (mentions_ != nullptr && mentions_->is_named_once(callee) && !passes_functions)
      return inline_only_call(call);
    std::vector<Node*> copies = inline_call(call);
    note_copies(copies);
    return copies;
  }

  bool stays_a_call(const Node& call, const Function& callee) const {
    return is_partitioned_call(call) && cost_.is_explosive(callee);
  }

  static std::vector<Value> values_of(const std::vector<Node*>& args) {
    return mapped(args, [](Node* arg) { return arg->output(); });
  }

  // A call of one of `owner`'s functions, to be inlined.
  Node* call(Graph& graph, const Node& owner, std::string_view role, const FunctionRef& callee,
             const std::vector<Value>& inputs, const std::vector<DataType>& results) {
    // An op must have one name in all entries, as its seeded stream goes by that. What was a TF1
    // conditional gets a name of its own in each, but its nodes' names are unique anyway.
    const bool was_tf1_branch = functional_op(owner) != "While" &&
                                outlined_from_entry_.contains(module_.find_function(callee.name));
    Node* made = Builder(graph).named(
        was_tf1_branch ? std::string(role) : fmt::format("{}/{}", owner.name(), role),
        "StatefulPartitionedCall", inputs,
        {{"f", attr::function(callee)}, {"Tout", attr::types(results)}});
    made->set_origin(owner.origin());
    const Compiled mark = keeps_compilation() ? compilation_within(owner) : Compiled::kNo;
    const bool repeats = mark != Compiled::kNo && functional_op(owner) == "While";
    set_compiled(*made, repeats ? Compiled::kInLoop : mark);
    return made;
  }

  Value call_condition(Graph& graph, const Node& loop, const std::vector<Value>& inputs) {
    Function& condition = function_in_attr(loop, "cond");
    if (condition.results().size() != 1) fail_at(loop, "its condition must give one result");
    const DataType type = condition.results()[0]->attr("T").type();
    Node* test = call(graph, loop, "cond", loop.attr("cond").function(), inputs,
                      {type == DataType::kInvalid ? DataType::kBool : type});
    return Builder(graph, loop.name()).op("ToBool", {test->output()});
  }

  Function* new_region(const Node& owner, std::string_view role, std::span<const Value> operands) {
    Function* region = module_.add_function(fmt::format("region_{}", role));
    for (const Value operand : operands) {
      region->add_arg("arg", without_ref(operand.type()))->set_origin(owner.origin());
    }
    return region;
  }

  static void drop_old_attrs(Node& node) {
    remove_attrs_if(node, [](std::string_view key) { return key != "parallel_iterations"; });
  }

  // The condition is tested before the loop and again at the end of its body, which leaves one
  // region to lay out. Returns the first test's call.
  Node* make_loop(Node& loop, int depth) {
    Graph& graph = loop.graph();
    std::vector<Value> operands(loop.inputs().begin(), loop.inputs().end());
    const std::vector<DataType> types = types_of(operands);
    const Value enters = call_condition(graph, loop, operands);
    Node* first_test = enters.node->input(0).node;
    note_copies({first_test});
    for (Node* control : loop.controls()) first_test->add_control(control);
    operands.insert(operands.begin(), enters);

    Function* body = new_region(loop, "body", operands);
    std::vector<Value> args = values_of(body->args());
    args.erase(args.begin());
    Node* step = call(body->body(), loop, "body", loop.attr("body").function(), args, types);
    const Value goes_on = call_condition(body->body(), loop, step->outputs());
    goes_on.node->input(0).node->add_control(step);
    body->add_result("go_on", goes_on);
    for (const Value next : step->outputs()) body->add_result("next", next);
    build(*body, depth + 1);

    const std::vector<Use> uses = data_uses(loop);
    drop_old_attrs(loop);
    loop.set_op(kLoopOp);
    loop.set_inputs(operands);
    loop.set_attr("T", attr::types(types_of(operands)));
    loop.set_attr("Tin", attr::types({}));
    loop.set_attr("body", attr::function({body->name()}));
    for (const Use use : uses) use.redirect({&loop, use.value().index + 1});
    return first_test;
  }

  void make_branches(Node& conditional, int depth) {
    std::vector<FunctionRef> originals = conditional.attr("branches").functions();
    if (conditional.op().ends_with("If")) {
      originals = {conditional.attr("else_branch").function(),
                   conditional.attr("then_branch").function()};
      Builder builder(conditional.graph(), conditional.name());
      conditional.set_input(
          0, builder.cast(builder.op("ToBool", {conditional.input(0)}), DataType::kInt32));
    }
    if (originals.empty()) fail_at(conditional, "it has no branches");
    const std::vector<DataType> results(conditional.output_types().begin(),
                                        conditional.output_types().end());
    std::vector<FunctionRef> branches;
    for (const FunctionRef& original : originals) {
      Function* branch = new_region(conditional, "branch", conditional.inputs().subspan(1));
      Node* arm = call(branch->body(), conditional, std::to_string(branches.size()), original,
                       values_of(branch->args()), results);
      for (const Value result : arm->outputs()) branch->add_result("result", result);
      branch->add_control_result(arm);
      build(*branch, depth + 1);
      branches.push_back({branch->name()});
    }
    drop_old_attrs(conditional);
    conditional.set_op("Case");
    conditional.set_attr("branches", attr::functions(branches));
    conditional.set_attr("Tout", attr::types(results));
    infer_attrs_from_inputs(conditional);
  }

  Module& module_;
  InliningCost cost_;
  Mentions* mentions_;
  std::span<Function* const> for_gpus_;
  size_t inlined_nodes_ = 0;
  absl::flat_hash_set<const Function*> modernized_;
  absl::flat_hash_set<const Function*> outlined_from_entry_;
};

}  // namespace

void build_regions(Function& entry) {
  register_loop_op(entry.module());
  RegionBuilder(entry, nullptr).run(entry);
}

void build_regions(Program& program, std::span<Function* const> for_gpus) {
  register_loop_op(*program.module);
  Mentions mentions;
  for (const Entry& entry : program.entries) mentions.add(entry.function->body().nodes());
  for (const Entry& entry : program.entries)
    RegionBuilder(*entry.function, &mentions, for_gpus).run(*entry.function);
}

}  // namespace graphshard
