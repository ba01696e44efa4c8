#include "tpu/inferred_shapes.h"

#include "tpu/marks.h"

namespace graphshard {

void record_inferred_shapes(Graph& /*graph*/, std::span<Node* const> nodes) {
  std::vector<StaticShape> shapes;
  for (Node* node : nodes) {
    shapes.assign(node->num_outputs(), StaticShape());
    node->set_attr(kInferredShapes, attr::shapes(shapes));
  }
}

StaticShape recorded_shape(Value value) {
  const std::vector<StaticShape> shapes = value.node->attr(kInferredShapes).shapes();
  return static_cast<size_t>(value.index) < shapes.size() ? shapes[value.index] : StaticShape();
}

}  // namespace graphshard
