#include "tpu/import/import_clusters.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <set>

#include "ir/call_graph.h"
#include "ir/diagnostics.h"
#include "ir/verifier.h"
#include "ops/kernels.h"
#include "passes/functional_ops.h"
#include "passes/inline.h"
#include "passes/node_lists.h"
#include "passes/rewriting.h"
#include "support/error.h"
#include "support/text.h"
#include "tpu/import/bfloat16.h"
#include "tpu/import/cluster_body.h"
#include "tpu/import/expand_cluster.h"
#include "tpu/import/feed_queues.h"
#include "tpu/import/form_clusters.h"
#include "tpu/import/refusals.h"
#include "tpu/import/replica_collectives.h"
#include "tpu/import/sources.h"
#include "tpu/import/system_ops.h"
#include "tpu/import/xla_kernels.h"
#include "tpu/import/xla_ops.h"
#include "tpu/rewrites/replicate_op.h"

namespace graphshard {
namespace {

int most_cores(Module& module) {
  int most = 1;
  for (const Node* node : all_nodes(module)) {
    if (describes_cluster(*node)) {
      most = std::max(most, replica_count(*node) * cores_per_replica(*node));
    }
  }
  return most;
}

using FunctionSet = absl::flat_hash_set<const Function*>;

bool names_any(const Node& node, const FunctionSet& functions) {
  const std::vector<Function*> named = functions_named_by(node);
  return std::any_of(named.begin(), named.end(), [&](auto* f) { return functions.contains(f); });
}

// Those of `functions`, which lists callees first, that reach a node for which `test` holds.
FunctionSet leading_to(const std::vector<Function*>& functions, bool (*test)(const Node&)) {
  FunctionSet found;
  const auto leads = [&](const Node& node) { return test(node) || names_any(node, found); };
  for (Function* function : functions) {
    if (any_node(function->body(), leads)) found.insert(function);
  }
  return found;
}

// An op that is placed on a TPU outside any cluster, which TensorFlow compiles by itself.
bool runs_alone_on_tpu(const Node& node) {
  return node.device().find("TPU:") != std::string_view::npos && cluster_of(node).empty();
}

bool is_replicate_op(const Node& node) { return node.is("_TPUReplicate"); }

void allow_lowering_around_clusters(Module& module) {
  const std::vector<Node*> nodes = all_nodes(module);
  const FunctionSet with_clusters = leading_to(callees_first(nodes), is_replicate_op);
  for (Node* node : nodes) {
    if (!functional_op(*node).empty() && names_any(*node, with_clusters)) allow_lowering(*node);
  }
}

std::vector<Function*> functions_in_clusters(Module& module) {
  std::vector<Node*> clusters = all_nodes(module);
  std::erase_if(clusters, [](const Node* node) { return !is_replicate_op(*node); });
  return reachable_functions(clusters);
}

bool clusters_write_variables(Module& module) {
  const auto writes = [](const Node& node) { return written_type(node) != DataType::kInvalid; };
  const std::vector<Function*> functions = functions_in_clusters(module);
  return std::any_of(functions.begin(), functions.end(),
                     [&](Function* function) { return any_node(function->body(), writes); });
}

// What a cluster runs is widened in the cluster's own copy, with its loops.
void widen_outside_clusters(Module& module) {
  const std::vector<Function*> reached = functions_in_clusters(module);
  const FunctionSet in_clusters(reached.begin(), reached.end());
  for (Graph* graph : module.graphs()) {
    if (!in_clusters.contains(graph->function())) widen_all_bfloat16(*graph, false);
  }
}

class ModuleLowerer {
 public:
  ModuleLowerer(Module& module, const Target& target, const LowerOptions& options,
                LowerSummary& summary)
      : module_(module),
        target_(target),
        use_float32_(options.float32),
        is_for_xla_(options.emit == "stablehlo"),
        summary_(summary) {}

  // Functions that nothing names are there for their own sake.
  void note_roots(const std::vector<SavedFunction>& kept) {
    FunctionSet named;
    for (const Node* node : all_nodes(module_)) {
      for (const Function* function : functions_named_by(*node)) named.insert(function);
    }
    for (const SavedFunction& saved : kept) roots_.push_back(saved.function);
    num_kept_roots_ = std::ssize(kept);
    for (Function* function : module_.functions()) {
      if (!named.contains(function)) roots_.push_back(function);
    }
  }

  void replace_host_ops() {
    std::string topology = plain_topology(most_cores(module_));
    bool has_tasks = false;
    for (Node* node : all_nodes(module_)) {
      if (describes_cluster(*node) && !node->attr("topology").string().empty()) {
        topology = node->attr("topology").string();
      }
      if (is_host_end(*node) || is_device_end(*node)) verify_node(*node);
      if (!is_host_end(*node)) continue;
      const PhysicalCore core = core_of_host_end(*node);
      has_tasks |= core.task > 0;
      cores_per_task_ = std::max(cores_per_task_, core.ordinal + 1);
      become_queue_op(*node, core, target_.host);
    }
    if (!has_tasks) cores_per_task_ = 0;
    keep_namesakes_apart(module_);
    decompile_functions_with_host_work(module_, target_);
    for (Graph* graph : module_.graphs()) {
      replace_system_ops(*graph, topology);
      replace_xla_ops(*graph);
      keep_xla_results(nodes_where(*graph, runs_alone_on_tpu), target_, forwarded_source);
      replace_stale_devices(*graph, target_);
    }
    refuse_tpu_only_ops(module_);
  }

  void encapsulate(const std::vector<SavedFunction>& saved) {
    const std::vector<Node*> nodes = all_nodes(module_);
    if (std::any_of(nodes.begin(), nodes.end(), [](Node* n) { return describes_cluster(*n); }))
      merge_aliased_handles(module_, saved);
    for (Graph* graph : module_.graphs()) form_clusters(*graph);
  }

  void expand_clusters(bool splits_update) {
    const DeclaredShapes shapes(module_);
    const ExpansionOptions options{use_float32_, splits_update, clusters_write_variables(module_),
                                   is_for_xla_};
    allow_lowering_around_clusters(module_);
    if (use_float32_) widen_outside_clusters(module_);
    for (Graph* graph : module_.graphs()) {
      for (Node* cluster : find_replicate_ops(*graph)) {
        const ClusterDevices devices(*cluster, target_, cores_per_task_);
        summary_.clusters.push_back(expand_cluster(*cluster, devices, shapes, options));
        if (splits_update && summary_.clusters.back().split_variables == 0) {
          summary_.notes.push_back(
              fmt::format("--shard-update finds nothing to split in the cluster {}",
                          summary_.clusters.back().name));
        }
      }
    }
    remove_unused_functions();
  }

  void clean_up() {
    refuse_stray_work_on_tiles(module_);
    int widened = 0;
    for (Graph* graph : module_.graphs()) {
      replace_stray_edges(*graph);
      replace_lone_collectives(*graph);
      for (Node* node : graph->nodes()) {
        if (is_device_end(*node)) become_queue_op(*node, {0, 0}, target_.host);
      }
      if (!is_for_xla_) widened += widen_where_no_kernel(*graph, target_);
      for (Node* node : graph->nodes()) {
        if (node->is("IdentityN") && !node->is_untouched()) bypass_identity_list(*node);
      }
      for (Node* node : graph->nodes()) {
        remove_tpu_marks(*node);
        keep_on_a_device_with_kernel(*node);
      }
      drop_stale_colocations(*graph);
    }
    limit_infeed_queues(module_);
    if (widened > 0) {
      summary_.notes.push_back(fmt::format(
          "{} node(s) compute in float32, as they have no kernel for bfloat16", widened));
    }
    if (!is_for_xla_) note_doubtful_ops();
  }

 private:
  // A gradient leaves the first form of a loop's body behind. Outside its cluster, one with an
  // AllToAll could only be refused.
  void forget_roots_that_need_replicas() {
    std::vector<Function*> functions = callees_first(all_nodes(module_));
    functions.insert(functions.end(), roots_.begin(), roots_.end());
    const FunctionSet needy = leading_to(functions, [](const Node& node) {
      return node.is("AllToAll") && !node.has_attr(kAlikeMark);
    });
    roots_.erase(std::remove_if(roots_.begin() + num_kept_roots_, roots_.end(),
                                [&](const Function* root) { return needy.contains(root); }),
                 roots_.end());
  }

  void remove_unused_functions() {
    forget_roots_that_need_replicas();
    std::vector<FunctionRef> names;
    names.reserve(roots_.size());
    for (const Function* root : roots_) names.push_back({root->name()});
    Node* anchor = module_.graph().add("roots", "NoOp");
    anchor->set_attr("functions", attr::functions(names));
    remove_unreachable_functions(module_);
    module_.graph().remove(anchor);
  }

  void keep_on_a_device_with_kernel(Node& node) const {
    if (!target_.has_gpus || node.device().find("GPU") == std::string_view::npos) return;
    if (!has_kernel(node, "GPU")) node.set_device(target_.host);
  }

  void note_doubtful_ops() {
    std::set<std::string_view> need_xla;
    std::set<std::string_view> cannot_run;
    for (const Node* node : all_nodes(module_)) {
      if (is_function_arg(*node) || is_function_result(*node) ||
          node->function_as_op() != nullptr) {
        continue;
      }
      // A Session places every top-level node before it runs any.
      if (!can_run(*node, target_) && node->graph().function() == nullptr) {
        fail_at(*node,
                "TensorFlow has no kernel for it on these devices, and could not load the output: "
                "--fetch what does not need it");
      }
      if (!can_run(*node, target_) || find_tensorflow_op(node->op()) == nullptr) {
        cannot_run.insert(node->op());
      } else if (node->op().starts_with("Xla")) {
        need_xla.insert(node->op());
      }
    }
    if (!need_xla.empty()) {
      summary_.notes.push_back("these ops need a TensorFlow that is built with XLA: " +
                               join(need_xla, ", "));
    }
    if (!cannot_run.empty()) {
      summary_.notes.push_back(
          "stock TensorFlow has no kernel for these ops as they are used here (--fetch leaves out "
          "what is not needed): " +
          join(cannot_run, ", "));
    }
  }

  Module& module_;
  const Target& target_;
  bool use_float32_;
  bool is_for_xla_;
  LowerSummary& summary_;
  int cores_per_task_ = 0;
  std::vector<Function*> roots_;
  ptrdiff_t num_kept_roots_ = 0;
};

}  // namespace

Target lowering_target(Module& module, std::string_view text) {
  const bool is_list = text != "cpu" && text != "gpu";
  const int count = is_list ? static_cast<int>(split(text, ',').size()) : most_cores(module);
  return Target::parse(Mesh::parse(std::to_string(count)), text);
}

void lower_tpu_module(Module& module, const Target& target, const LowerOptions& options,
                      const std::vector<SavedFunction>& kept_functions, PassManager& passes,
                      LowerSummary& summary) {
  ModuleLowerer lowerer(module, target, options, summary);
  lowerer.note_roots(kept_functions);
  passes.transform("replace-host-ops", module, [&] { lowerer.replace_host_ops(); });
  passes.transform("encapsulate", module, [&] { lowerer.encapsulate(kept_functions); });
  passes.transform("expand-clusters", module,
                   [&] { lowerer.expand_clusters(options.shard_update); });
  passes.transform("clean-up", module, [&] { lowerer.clean_up(); });
}

}  // namespace graphshard
