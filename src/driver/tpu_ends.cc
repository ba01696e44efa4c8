#include "driver/tpu_ends.h"

#include "analysis/static_shapes.h"
#include "ir/traversal.h"
#include "ops/traits.h"
#include "passes/rewriting.h"
#include "tpu/import/feed_queues.h"

namespace graphshard {
namespace {

bool is_forward_work(const Node& node) {
  return !cluster_of(node).empty() && node.name().find("gradients") == std::string_view::npos;
}

// Unlike attention's softmax, a head's is followed by no product.
bool takes_logits(Node& node) {
  if (!is_one_of(node.op(), std::array{"ArgMax", "LogSoftmax", "Sigmoid", "Softmax",
                                       "SoftmaxCrossEntropyWithLogits",
                                       "SparseSoftmaxCrossEntropyWithLogits"}))
    return false;
  const std::vector<Node*> later = reached_from({&node}, [](const Node& from, const auto& reach) {
    for (const Use use : data_uses(from)) {
      if (!is_contraction(from) && is_forward_work(*use.user) &&
          !has_trait(*use.user, kReadsShape) && !closes_loop(from, *use.user))
        reach(*use.user);
    }
  });
  return std::ranges::none_of(later, [](const Node* each) { return is_contraction(*each); });
}

// What the last layer multiplies, such as a pooled sentence.
Value features_behind(Value logits) {
  constexpr int kMostSteps = 4;
  for (int step = 0; step < kMostSteps && logits.node->num_inputs() > 0; ++step) {
    if (is_contraction(*logits.node)) return logits.node->input(0);
    logits = logits.node->input(0);
  }
  return {};
}

}  // namespace

Inspection::Signature find_tpu_ends(Graph& graph) {
  const StaticShapes shapes(graph);
  Inspection::Signature ends;
  const auto add = [&](std::vector<Inspection::Tensor>& list, const std::string& key, Value value) {
    if (value && std::ranges::count(list, value.name(), &Inspection::Tensor::name) == 0)
      list.push_back({key, value.name(), type_name(value.type()), shapes.of(value).to_string()});
  };
  for (Node* node : graph.nodes()) {
    if (is_device_end(*node)) {
      for (const Value fed : node->outputs()) add(ends.inputs, std::to_string(fed.index), fed);
      for (const Value sent : node->inputs()) add(ends.outputs, "outfeed", sent);
    } else if (is_forward_work(*node) && node->num_inputs() > 0 && takes_logits(*node)) {
      add(ends.outputs, "logits", node->input(0));
      add(ends.outputs, "features", features_behind(node->input(0)));
    }
  }
  return ends;
}

}  // namespace graphshard
