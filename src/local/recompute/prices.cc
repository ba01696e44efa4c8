#include "local/recompute/prices.h"

#include "ops/traits.h"

namespace graphshard {
namespace {

constexpr double kLargestFreeTensor = 64;

// Between a CPU's figures and a GPU's.
constexpr double kOperationsPerByte = 24;
constexpr double kHalfOperationsPerByte = 128;
constexpr double kToStartAnOp = 1 << 13;
constexpr double kToStartACollective = 1 << 18;
constexpr double kToSendAByte = 16;

bool is_view(const LocalProgram& program, const Node& node) {
  if (node.num_inputs() == 0 || node.is_stateful() || node.input(0).type() == DataType::kVariant)
    return false;
  if (has_trait(node, kAliasesOperand)) return node.num_outputs() == 1;
  // A device's or a micro-batch's rows of an input.
  return node.is("Slice") && !program.work.contains(&node) &&
         is_function_arg(*buffer_of(program, node.input(0)).node);
}

bool is_there_anyway(const Node& node) {
  if (node.num_inputs() == 0) return true;
  if (node.is(kAllGatherOp)) return node.has_attr(kBucketedAttr);
  // Reads of variables, and elements of lists.
  return traits_of(node).work == Work::kNone && !has_regions(node) &&
         (node.is_stateful() || node.input(0).type() == DataType::kVariant);
}

// A size that only the run knows is taken to be that of the largest operand. A further result of
// unknown size is a kernel's reserve, which is small.
double guessed_bytes(const LocalProgram& program, Value value) {
  constexpr int kLongestWalk = 16;
  for (int walked = 0; walked < kLongestWalk; ++walked) {
    const Node& node = *value.node;
    if (value.index > 0 || node.num_inputs() == 0 || has_trait(node, kReadsShape)) break;
    double largest = 0;
    for (const Value input : node.inputs())
      largest = std::max(largest, program.bytes_of(input).value_or(0));
    if (largest > kLargestFreeTensor || program.shapes.contains(node.input(0))) return largest;
    value = node.input(0);
  }
  return 0;
}

}  // namespace

double bytes_filled(const LocalProgram& program, Value value) {
  if (value.type() == DataType::kResource || value.type() == DataType::kVariant) return 0;
  const std::optional<double> known = program.bytes_of(value);
  const double bytes = known ? *known : guessed_bytes(program, value);
  return bytes > kLargestFreeTensor ? bytes : 0;
}

Value buffer_of(const LocalProgram& program, Value value) {
  while (is_view(program, *value.node)) value = value.node->input(0);
  return value;
}

double bytes_to_keep(const LocalProgram& program, Value value) {
  const Value buffer = buffer_of(program, value);
  return is_there_anyway(*buffer.node) ? 0 : bytes_filled(program, buffer);
}

double time_to_run(const LocalProgram& program, Node& node) {
  if (is_view(program, node)) return 1;
  OpWork work = value_or(program.work, &node);
  if (work.bytes == 0) {
    for (const Value input : node.inputs()) work.bytes += bytes_filled(program, input);
    for (int r = 0; r < node.num_outputs(); ++r)
      work.bytes += bytes_filled(program, node.output(r));
  }
  if (is_collective(node)) return kToStartACollective + kToSendAByte * work.bytes;
  return kToStartAnOp + work.bytes +
         (work.operations + work.cpu_operations) /
             (work.is_half ? kHalfOperationsPerByte : kOperationsPerByte);
}

}  // namespace graphshard
