#include "passes/unfuse.h"

#include <cmath>
#include <numbers>

#include "passes/rewiring.h"

namespace graphshard {
namespace {

constexpr std::string_view kFused = "_Fused";

// With those of the fused node's attrs that `op` has too.
Node* part_of(const Node& fused, Builder& b, std::string_view op,
              const std::vector<Value>& inputs) {
  Node* made = b.node(op, inputs);
  for (const AttrSignature& known : find_tensorflow_op(op)->attrs) {
    if (fused.has_attr(known.name) && !made->has_attr(known.name))
      made->set_attr(known.name, fused.attr(known.name));
  }
  return made;
}

Value gelu(Builder& b, Value x, bool is_exact) {
  const auto times = [&](Value y, double factor) {
    return b.op("Mul", {y, b.number(factor, x.type())});
  };
  Value gate;
  if (is_exact) {
    gate = b.op("Erf", {times(x, 1 / std::numbers::sqrt2)});
  } else {
    const Value cubic = times(b.op("Mul", {x, b.op("Square", {x})}), 0.044715);
    gate = b.op("Tanh", {times(b.op("AddV2", {x, cubic}), std::sqrt(2 / std::numbers::pi))});
  }
  return b.op("Mul", {times(x, 0.5), b.op("AddV2", {gate, b.number(1, x.type())})});
}

// How many of the further operands a step takes; -1 for a step that is not known.
int operands_of_step(std::string_view step) {
  if (step == "FusedBatchNorm") return 4;
  if (step == "BiasAdd" || step == "Add") return 1;
  return is_one_of(step, std::array{"Elu", "GeluApproximate", "GeluExact", "LeakyRelu", "Relu",
                                    "Relu6", "Sigmoid", "Tanh"})
             ? 0
             : -1;
}

Value apply_step(const Node& fused, Builder& b, std::string_view step, std::vector<Value> inputs) {
  const std::string_view format = fused.attr("data_format").string();
  const NewAttr channels = {"data_format",
                            attr::string(format.starts_with("NC") ? "NCHW" : "NHWC")};
  if (step == "Add" || (step == "BiasAdd" && format.empty())) return b.op("AddV2", inputs);
  if (step == "BiasAdd") return b.op(step, inputs, {channels});
  if (step == "LeakyRelu")
    return b.op(step, inputs, {{"alpha", attr::copy(fused.attr("leakyrelu_alpha"))}});
  if (step.starts_with("Gelu")) return gelu(b, inputs[0], step == "GeluExact");
  if (step != "FusedBatchNorm") return b.op(step, inputs);
  return b.op(step, inputs,
              {channels,
               {"epsilon", attr::copy(fused.attr("epsilon"))},
               {"is_training", attr::boolean(false)}});
}

void unfuse_product(Node& node) {
  const std::vector<std::string_view> steps = node.attr("fused_ops").strings();
  const std::vector<int> counts = mapped(steps, operands_of_step);
  if (is_one_of(-1, counts) || std::reduce(counts.begin(), counts.end(), 2) != node.num_inputs() ||
      !is_floating(node.output().type()) || node.attr("filter_format").string().starts_with("OI"))
    return;
  replace_node(node, [&](Builder& b) {
    Value result =
        part_of(node, b, node.op().substr(kFused.size()), {node.input(0), node.input(1)})->output();
    int next = 2;
    for (size_t s = 0; s < steps.size(); ++s) {
      std::vector<Value> inputs = {result};
      for (int i = 0; i < counts[s]; ++i) inputs.push_back(node.input(next++));
      result = apply_step(node, b, steps[s], inputs);
    }
    return std::vector{result};
  });
}

void unfuse_batch_norm(Node& node) {
  constexpr int kOwnOperands = 5;
  const std::string_view activation = node.attr("activation_mode").string();
  if (activation != "Identity" && activation != "Relu") return;
  replace_node(node, [&](Builder& b) {
    const std::span<const Value> own = node.inputs().first(kOwnOperands);
    std::vector<Value> results =
        part_of(node, b, "FusedBatchNormV3", {own.begin(), own.end()})->outputs();
    for (int i = kOwnOperands; i < node.num_inputs(); ++i)
      results[0] = b.op("AddV2", {results[0], node.input(i)});
    results[0] = b.op(activation, {results[0]});
    return results;
  });
}

}  // namespace

void unfuse_ops(Graph& graph) {
  for (Node* node : graph.nodes()) {
    const std::string_view op = node->op();
    if (!op.starts_with(kFused)) continue;
    if (is_one_of(op, std::array{"_FusedConv2D", "_FusedConv3D", "_FusedDepthwiseConv2dNative",
                                 "_FusedMatMul"})) {
      unfuse_product(*node);
    } else if (op == "_FusedBatchNormEx") {
      unfuse_batch_norm(*node);
    }
  }
}

void become_plain_call(Node& batcher) {
  become(batcher, "StatefulPartitionedCall", {batcher.inputs().begin(), batcher.inputs().end()},
         {{"f", attr::copy(batcher.attr("f"))}, {"Tout", attr::copy(batcher.attr("Tout"))}});
}

}  // namespace graphshard
