#include "local/value_sizes.h"

#include "local/host_work.h"
#include "local/schedule.h"

namespace graphshard {

ValueSizes::ValueSizes(const LocalProgram& program, Function& region)
    : first_values_(region.body().id_limit()) {
  bytes_.reserve(first_values_.size());
  for (Node* node : region.body().nodes()) {
    if (!is_in_a_step(*node)) add(program, *node, 0);
  }
  for (const Step& step : program.schedules.at(&region)) {
    for (Node* node : step.nodes)
      add(program, *node, has_trait(*node, kReadsShape) ? 0 : largest_operand(*node));
  }
}

void ValueSizes::add(const LocalProgram& program, Node& node, double guess) {
  first_values_[node.id()] = bytes_.size();
  for (int r = 0; r < node.num_outputs(); ++r) {
    const Value value = node.output(r);
    const bool is_handle =
        value.type() == DataType::kResource || value.type() == DataType::kVariant;
    bytes_.push_back(is_handle ? 0 : program.bytes_of(value).value_or(guess));
    // A further result of unknown rank is a kernel's reserve, such as a batch normalisation's.
    if (r == 0 && !has_regions(node) && node.num_outputs() > 1 && program.bytes_of(value))
      guess = 0;
  }
}

double ValueSizes::largest_operand(const Node& node) const {
  double bytes = 0;
  for (const Value input : node.inputs()) bytes = std::max(bytes, of(input));
  return bytes;
}

double ValueSizes::of_results(Node& node) const {
  double bytes = 0;
  for (int r = 0; r < node.num_outputs(); ++r) bytes += of(node.output(r));
  return bytes;
}

bool ValueSizes::is_kernel(Node& node) const {
  if (!has_regions(node) && std::max(largest_operand(node), of_results(node)) <= kTinyBytes)
    return false;
  return !is_view(node) && !reads_variable(node) && !has_trait(node, kReadsShape) &&
         !node.inputs().empty() && !node.has_attr(kOnHostAttr);
}

}  // namespace graphshard
