#include "lower/entry_cut.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "analysis/frames.h"
#include "analysis/static_shapes.h"
#include "ir/call_graph.h"
#include "ir/diagnostics.h"
#include "lower/feed_queues.h"
#include "lower/replica_exchanges.h"
#include "lower/rewiring.h"
#include "lower/system_ops.h"
#include "tpu/clusters.h"
#include "tpu/marks.h"
#include "tpu/replicate_op.h"

namespace graphshard {
namespace {

std::string_view cluster_name(const Node& node) { return node.attr(kClusterMark).string(); }

// The ends of the infeed or the outfeed among `nodes` and the functions that they run.
std::vector<Node*> find_ends(std::vector<Node*> nodes, std::string_view prefix) {
  for (Function* function : reachable_functions(nodes)) {
    for (Node* node : function->body().nodes()) nodes.push_back(node);
  }
  std::erase_if(nodes, [&](const Node* node) { return !node->op().starts_with(prefix); });
  return nodes;
}

class EntryCutter {
 public:
  EntryCutter(Graph& graph, const std::vector<Value>& feeds, const std::vector<Node*>& fetches)
      : graph_(graph), feeds_(feeds), fetches_(fetches), frames_(graph), shapes_(graph) {}

  std::vector<CutInput> run() {
    std::vector<Node*> inside = fetches_;
    if (Node* enqueue = bypass_outfeed()) inside.push_back(enqueue);
    std::erase_if(inside, [](const Node* node) { return cluster_name(*node).empty(); });
    for (const Node* node : inside) open_loops_around(*node);
    for (const Node* node : inside) dissolve_cluster(cluster_name(*node));
    for (const Value feed : feeds_) {
      if (!is_device_end(*feed.node)) cut_feed(feed);
    }
    cut_infeeds();
    check_what_is_left();
    return std::move(inputs_);
  }

 private:
  std::vector<Node*> needed() const { return needed_with_clusters(graph_, fetches_); }

  bool is_in_loop(const Node& node) const {
    const LoopFrame* frame = frames_.frame_of(node);
    if (frame != nullptr && flow_op(node) == FlowOp::kExit) frame = frame->parent;
    return frame != nullptr && !opened_.contains(frame);
  }

  // To fetch one core's outfeed is to fetch what the cluster puts there.
  Node* bypass_outfeed() {
    const std::vector<Node*> nodes = needed();
    const std::vector<Node*> dequeues = find_ends(nodes, "OutfeedDequeue");
    if (dequeues.size() != 1 || !find_ends(nodes, "OutfeedEnqueue").empty()) return nullptr;
    Node& dequeue = *dequeues[0];
    std::vector<Node*> enqueues = find_ends(graph_.nodes(), "OutfeedEnqueue");
    std::erase_if(enqueues, [&](const Node* node) {
      return types_of(node->inputs()) != types_of(dequeue.outputs());
    });
    if (enqueues.size() != 1 || &enqueues[0]->graph() != &graph_ || &dequeue.graph() != &graph_) {
      return nullptr;
    }
    become_identity(dequeue, {enqueues[0]->inputs().begin(), enqueues[0]->inputs().end()});
    return enqueues[0];
  }

  // The body then runs once, on the values that enter the loop.
  void open_loops_around(const Node& node) {
    const LoopFrame* frame = frames_.frame_of(node);
    if (frame != nullptr && flow_op(node) == FlowOp::kExit) frame = frame->parent;
    for (; frame != nullptr && opened_.insert(frame).second; frame = frame->parent) {
      for (const LoopVariable& variable : frame->variables) {
        become_identity(*variable.merge, {variable.enter->output()});
        variable.merge->remove_attr("_output_shapes");
        after_opened_.insert(variable.exits.begin(), variable.exits.end());
        if (Node* fork = variable.switch_node) {
          graph_.replace_uses(fork->output(1), fork->output(0));
          become_identity(*fork, {fork->input(0)});
          fork->remove_attr("_output_shapes");
        }
      }
      for (Node* member : frame->members) {
        if (flow_op(*member) == FlowOp::kEnter) become_identity(*member, {member->input(0)});
      }
    }
  }

  void dissolve_cluster(std::string_view name) {
    if (name.empty()) return;
    std::vector<Node*> members = graph_.nodes();
    std::erase_if(members, [&](const Node* node) { return cluster_name(*node) != name; });
    for (Node* member : members) {
      remove_tpu_marks(*member);
      if (member->is("TPUReplicateMetadata")) become_identity(*member, {});
      for (const Value input : member->inputs()) {
        if (input.node->is("TPUReplicatedInput"))
          become_identity(*input.node, {input.node->input(0)});
      }
      for (const Use use : member->uses()) {
        if (use.user->is("TPUReplicatedOutput")) after_opened_.insert(use.user);
      }
    }
    for (Function* function : reachable_functions(members)) {
      for (Node* node : function->body().nodes()) members.push_back(node);
    }
    for (Node* member : members) {
      if (is_replica_exchange(*member)) member->set_attr(kAlikeMark, attr::boolean(true));
    }
  }

  static void detach(Node& node) {
    node.clear_controls();
    node.remove_attr("_class");
    remove_tpu_marks(node);
  }

  Value add_placeholder(const std::string& tensor, std::string_view name, DataType type,
                        const StaticShape& shape) {
    Node* made = Builder(graph_).named(
        name, "Placeholder", {}, {{"dtype", attr::type(type)}, {"shape", attr::shape(shape)}});
    inputs_.push_back({tensor, made});
    return made->output();
  }

  void cut_feed(Value feed) {
    Node& node = *feed.node;
    if (is_in_loop(node))
      fail_at(node, "it is in a loop, so it can be fed only for a fetch in that loop");
    if (node.op().starts_with("Placeholder") || is_ref(feed.type())) return;
    const StaticShape shape = shapes_.of(feed);
    if (node.num_outputs() > 1) {
      const std::string name = fmt::format("{}/output_{}", node.name(), feed.index);
      graph_.replace_uses(feed, add_placeholder(feed.name(), name, feed.type(), shape));
      return;
    }
    detach(node);
    become(node, "Placeholder", {},
           {{"dtype", attr::type(feed.type())}, {"shape", attr::shape(shape)}});
    inputs_.push_back({feed.name(), &node});
  }

  int replicas_of(const Node& member) const {
    for (const Node* node : graph_.nodes()) {
      if (node->is("TPUReplicateMetadata") && cluster_name(*node) == cluster_name(member)) {
        return replica_count(*node);
      }
    }
    return 1;
  }

  void cut_infeeds() {
    const std::vector<Node*> nodes = needed();
    const bool is_filled = !find_ends(nodes, "InfeedEnqueue").empty();
    absl::flat_hash_set<Value> used(feeds_.begin(), feeds_.end());
    for (const Node* node : nodes) used.insert(node->inputs().begin(), node->inputs().end());
    for (Node* fetch : fetches_) {
      for (const Value output : fetch->outputs()) used.insert(output);
    }
    for (Node* node : nodes) {
      if (!node->op().starts_with("InfeedDequeue") || is_in_loop(*node)) continue;
      const bool is_fed =
          std::any_of(feeds_.begin(), feeds_.end(), [&](Value feed) { return feed.node == node; });
      if (is_fed || !is_filled) cut_infeed(*node, is_fed ? 1 : replicas_of(*node), used);
    }
  }

  // The node keeps its name and its outputs, so that a Session can feed those too.
  void cut_infeed(Node& node, int replicas, const absl::flat_hash_set<Value>& used) {
    std::vector<StaticShape> shapes = node.is("InfeedDequeue")
                                          ? std::vector{node.attr("shape").shape()}
                                          : node.attr("shapes").shapes();
    shapes.resize(node.num_outputs());
    Builder b(graph_, node.name());
    std::vector<Value> values;
    for (const Value output : node.outputs()) {
      if (!used.contains(output)) {
        values.push_back(b.constant(encode_reals(output.type(), {}, {})));
        continue;
      }
      std::vector<Value> fed;
      for (int replica = 0; replica < replicas; ++replica) {
        const std::string name =
            replicas == 1
                ? fmt::format("{}/output_{}", node.name(), output.index)
                : fmt::format("{}/replica_{}/output_{}", node.name(), replica, output.index);
        fed.push_back(add_placeholder(replicas == 1 ? output.name() : name + ":0", name,
                                      output.type(), shapes[output.index]));
      }
      values.push_back(replicas == 1 ? fed[0] : b.op("TPUReplicatedInput", fed));
    }
    if (replicas == 1) detach(node);
    for (const Use use : std::vector(node.uses().begin(), node.uses().end())) {
      if (use.is_control() && replicas == 1) use.user->remove_control(&node);
    }
    node.remove_attr("_output_shapes");
    become_identity(node, values);
  }

  void check_what_is_left() const {
    const std::vector<Node*> nodes = needed();
    for (const Node* node : nodes) {
      if (after_opened_.contains(node)) {
        fail_at(*node, "one fetch needs it, while another lies inside its cluster or loop");
      }
    }
    for (const std::string_view feed : {"Infeed", "Outfeed"}) {
      const std::vector<Node*> readers = find_ends(nodes, fmt::format("{}Dequeue", feed));
      if (readers.empty() || !find_ends(nodes, fmt::format("{}Enqueue", feed)).empty()) continue;
      fail_at(
          *readers[0],
          "it would wait for ever, as nothing that is kept fills its queue: fetch a tensor inside "
          "the cluster, or add a --target that runs the {}Enqueue ops",
          feed);
    }
  }

  Graph& graph_;
  const std::vector<Value>& feeds_;
  const std::vector<Node*>& fetches_;
  LoopFrames frames_;
  StaticShapes shapes_;
  absl::flat_hash_set<const LoopFrame*> opened_;
  // What has lost its meaning, as its loop or cluster is gone.
  absl::flat_hash_set<const Node*> after_opened_;
  std::vector<CutInput> inputs_;
};

}  // namespace

std::vector<CutInput> cut_at_entry_points(Graph& graph, const std::vector<Value>& feeds,
                                          const std::vector<Node*>& fetches) {
  rename_duplicate_clusters(graph, RenamedMembers::kBelowPivot);
  return EntryCutter(graph, feeds, fetches).run();
}

std::vector<Node*> needed_with_clusters(const Graph& graph, std::vector<Node*> roots) {
  absl::flat_hash_map<std::string_view, std::vector<Node*>> members;
  for (Node* node : graph.nodes()) {
    if (!cluster_name(*node).empty()) members[cluster_name(*node)].push_back(node);
  }
  std::vector<bool> is_needed(graph.id_limit());
  while (!roots.empty()) {
    const Node& node = *roots.back();
    roots.pop_back();
    if (is_needed[node.id()]) continue;
    is_needed[node.id()] = true;
    for (const Value input : node.inputs()) roots.push_back(input.node);
    roots.insert(roots.end(), node.controls().begin(), node.controls().end());
    if (const auto cluster = members.extract(cluster_name(node))) {
      roots.insert(roots.end(), cluster.mapped().begin(), cluster.mapped().end());
    }
  }
  std::vector<Node*> needed = graph.nodes();
  std::erase_if(needed, [&](const Node* node) { return !is_needed[node->id()]; });
  return needed;
}

}  // namespace graphshard
