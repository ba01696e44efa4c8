#include "spmd/spread_update.h"

namespace graphshard {
namespace {

// Terms of a gradient are best added up on each device first, and scattered once.
bool adds_up_terms(const LocalRegion& region, Node& node) {
  if (region.partitioning().facts.rule(node).linearity != Linearity::kSum) return false;
  const auto is_term = [&](Value input) { return region.layout_of(input).is_partial(); };
  return std::count_if(node.inputs().begin(), node.inputs().end(), is_term) > 1;
}

}  // namespace

const Layout& layout_to_go_by(const LocalRegion& region, Node& node, int tensor) {
  const Layouts& layouts = region.partitioning().layouts;
  const bool is_operand = tensor < node.num_inputs();
  const Value value = is_operand ? node.input(tensor) : node.output(tensor - node.num_inputs());
  const Layout& usual = is_operand ? region.layout_of(value) : layouts.of(value);
  const Layout* plain = layouts.before_spread(value);
  if (plain == nullptr) return usual;
  if (layouts.is_in_update(node) && !adds_up_terms(region, node)) return layouts.of(value);
  return (usual.split_axes() & layouts.spread_axes().mask()) != 0 ? *plain : usual;
}

void mark_if_paced(const Layouts& layouts, Value value, Value made) {
  if (is_exchange(*made.node) && layouts.before_spread(value) != nullptr)
    made.node->set_attr(kPacedAttr, attr::boolean(true));
}

}  // namespace graphshard
