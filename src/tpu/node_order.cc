#include "tpu/node_order.h"

#include <numeric>
#include <queue>

#include "analysis/frames.h"
#include "ir/module.h"
#include "ir/traversal.h"

namespace graphshard {
namespace {

bool is_back_edge(const Node& source, const Node& user) {
  return source.op().ends_with("NextIteration") && flow_op(user) == FlowOp::kMerge;
}

}  // namespace

std::vector<uint32_t> import_ranks(Function& function) {
  const Graph& graph = function.body();
  std::vector<uint32_t> ranks(graph.id_limit());  // From 1; 0 until a node is taken.
  std::vector<int> missing(graph.id_limit());     // Of the nodes that had to wait.
  std::vector<bool> is_awaited(graph.id_limit());
  uint32_t count = 0;
  for (const Node* arg : function.args()) ranks[arg->id()] = ++count;

  const auto later = [](const Node* a, const Node* b) { return a->id() > b->id(); };
  std::priority_queue<const Node*, std::vector<const Node*>, decltype(later)> ready(later);
  for (const Node* node : graph.nodes()) {
    if (ranks[node->id()] != 0) continue;
    for_each_neighbor(*node, Direction::kToInputs, [&](const Node* source) {
      if (ranks[source->id()] != 0 || is_back_edge(*source, *node)) return;
      ++missing[node->id()];
      is_awaited[source->id()] = true;
    });
    if (missing[node->id()] == 0) ready.push(node);
    while (!ready.empty()) {
      const Node* next = ready.top();
      ready.pop();
      ranks[next->id()] = ++count;
      if (!is_awaited[next->id()]) continue;
      for (const Use use : next->uses()) {
        int& left = missing[use.user->id()];
        if (left > 0 && !is_back_edge(*next, *use.user) && --left == 0) ready.push(use.user);
      }
    }
  }
  if (count < graph.size()) topological_order(graph);  // It names the cycle.
  for (const Node* result : function.results()) ranks[result->id()] = ++count;
  return ranks;
}

std::vector<Node*> depth_first(const Graph& graph, const std::vector<Node*>& roots,
                               Direction direction, const NodeOrder& less) {
  struct Step {
    Node* node;
    bool leaves;
  };
  std::vector<bool> entered(graph.id_limit());
  std::vector<Step> stack;
  const auto push = [&](Node* node) {
    if (!entered[node->id()]) stack.push_back({node, false});
  };
  const auto sort_from = [&](size_t start) {
    std::sort(stack.begin() + static_cast<ptrdiff_t>(start), stack.end(),
              [&](const Step& a, const Step& b) { return less(a.node, b.node); });
  };
  for (Node* root : roots) push(root);
  sort_from(0);
  std::vector<Node*> order;
  while (!stack.empty()) {
    const auto [node, leaves] = stack.back();
    stack.pop_back();
    if (leaves) order.push_back(node);
    if (entered[node->id()]) continue;
    entered[node->id()] = true;
    stack.push_back({node, true});
    const size_t start = stack.size();
    for_each_neighbor(*node, direction, push);
    sort_from(start);
  }
  return order;
}

std::vector<Node*> ends_of(const Graph& graph) {
  std::vector<Node*> ends = graph.nodes();
  std::erase_if(ends, [](const Node* node) { return !node->uses().empty(); });
  return ends;
}

std::vector<int> input_order(const Node& node, const std::function<bool(Value)>& was_replaced) {
  std::vector<int> order(node.inputs().size() + node.controls().size());
  std::iota(order.begin(), order.end(), 0);
  for (int i = 0; i < node.num_inputs(); ++i) {
    if (was_replaced(node.input(i))) std::swap(order[i], order.back());
  }
  std::erase_if(order, [&](int i) { return i >= node.num_inputs(); });
  return order;
}

}  // namespace graphshard
