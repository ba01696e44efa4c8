#include "local/recompute/min_cut.h"

#include <limits>

#include "local/devices.h"
#include "local/recompute/flow_network.h"
#include "local/recompute/prices.h"
#include "local/region_builder.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

constexpr double kInfinite = std::numeric_limits<double>::infinity();

bool is_handle_type(DataType type) {
  return type == DataType::kResource || type == DataType::kVariant || is_ref(type);
}

// Such as an ArgMax. Its operand's copy may round otherwise, and the backward pass must not then
// go by other indices or sizes than the forward pass did.
bool decides_by_values(const Node& node) {
  if (has_trait(node, kDataDependentSize)) return true;
  const auto is_real = [](Value input) { return is_floating(input.type()); };
  return std::ranges::any_of(node.output_types(), is_integer) && !has_trait(node, kReadsShape) &&
         std::ranges::any_of(node.inputs(), is_real);
}

// Such as the statistics of a normalisation, whose copies would be many and save nothing.
double negligible_bytes(const LocalProgram& program, std::span<Node* const> block) {
  constexpr double kShareOfLargest = 1.0 / 1024;
  double largest = 0;
  for (Node* node : block) {
    if (node->num_outputs() > 0)
      largest = std::max(largest, bytes_to_keep(program, node->output()));
  }
  return kShareOfLargest * largest;
}

}  // namespace

bool may_be_recomputed(const Node& node) {
  if (node.is_stateful() || is_interface(node) || has_regions(node) || node.num_outputs() == 0 ||
      node.has_attr(kOnceAttr) || node.has_attr(kStandaloneAttr) || node.has_attr(kBucketedAttr) ||
      node.is(kSendRecvOp) || has_trait(node, kCallsPython) || decides_by_values(node))
    return false;
  if (node.may_name_functions() && !is_collective(node) && !functions_named_by(node).empty())
    return false;
  const auto is_handle = [](Value input) { return is_handle_type(input.type()); };
  return std::ranges::none_of(node.inputs(), is_handle) &&
         std::ranges::none_of(node.output_types(), is_handle_type);
}

Node* add_recomputation(LocalProgram& program, Node& original, Graph& into) {
  static const EncodedAttr kTrue = attr::boolean(true);
  Node* copy = add_twin(program, original, into);
  copy->rename(std::string(original.name()) + "/again");
  copy->set_attr(kRecomputedAttr, kTrue.view());
  return copy;
}

CutProblem::CutProblem(const LocalProgram& program, std::span<Node* const> block,
                       std::span<const Value> wanted, std::span<const Value> kept_anyway,
                       std::span<const Value> charged) {
  absl::flat_hash_set<Value> free_buffers;
  for (const Value value : kept_anyway) free_buffers.insert(buffer_of(program, value));
  const double negligible = negligible_bytes(program, block);
  absl::flat_hash_map<Value, int> numbers;
  absl::flat_hash_map<Value, int> buffers;
  const auto add = [&](Value value, int maker) {
    const Value buffer = buffer_of(program, value);
    if (free_buffers.contains(buffer)) return;
    const double bytes = maker == kOutside || buffers.contains(buffer)
                             ? bytes_filled(program, buffer)
                         : buffer == value ? bytes_to_keep(program, buffer)
                                           : 0;
    const auto number = static_cast<int>(tensors_.size());
    if (bytes > negligible && numbers.try_emplace(value, number).second)
      tensors_.push_back({maker, buffers.try_emplace(buffer, number).first->second, bytes});
  };
  for (const Value value : charged) add(value, kOutside);
  for (int place = 0; place < std::ssize(block); ++place) {
    Node& node = *block[place];
    const size_t before = tensors_.size();
    for (int r = 0; r < node.num_outputs(); ++r) add(node.output(r), place);
    const bool is_candidate = tensors_.size() > before && may_be_recomputed(node);
    times_.push_back(is_candidate ? time_to_run(program, node) : kInfinite);
    for (int i = 0; is_candidate && i < node.num_inputs(); ++i) {
      if (const int tensor = value_or(numbers, node.input(i), -1); tensor >= 0)
        operands_.emplace_back(place, tensor);
    }
  }
  for (const Value value : wanted) {
    if (const int tensor = value_or(numbers, value, -1); tensor >= 0) wanted_.push_back(tensor);
  }
  std::ranges::sort(wanted_);
  wanted_.erase(std::unique(wanted_.begin(), wanted_.end()), wanted_.end());
}

// On the sink's side are the nodes that are copied, and the tensors that are needed later.
CutProblem::Answer CutProblem::solve(double price) const {
  const auto node_vertex = [](int place) {
    return place == kOutside ? FlowNetwork::kSource : 2 + place;
  };
  const auto tensor_vertex = [&](int tensor) { return 2 + std::ssize(times_) + tensor; };
  FlowNetwork network(tensor_vertex(std::ssize(tensors_)));
  for (int place = 0; place < std::ssize(times_); ++place)
    network.add_edge(FlowNetwork::kSource, node_vertex(place), times_[place]);
  for (int t = 0; t < std::ssize(tensors_); ++t)
    network.add_edge(node_vertex(tensors_[t].maker), tensor_vertex(t), price * tensors_[t].bytes);
  for (const auto& [place, tensor] : operands_)
    network.add_edge(tensor_vertex(tensor), node_vertex(place), kInfinite);
  for (const int tensor : wanted_)
    network.add_edge(tensor_vertex(tensor), FlowNetwork::kSink, kInfinite);
  const std::vector<bool> is_later = network.cut();

  Answer answer;
  for (int place = 0; place < std::ssize(times_); ++place) {
    answer.is_copied.push_back(is_later[node_vertex(place)]);
    if (answer.is_copied.back()) answer.time += times_[place];
  }
  std::vector<bool> is_counted(tensors_.size());
  for (int t = 0; t < std::ssize(tensors_); ++t) {
    const auto& [maker, buffer, bytes] = tensors_[t];
    if (!is_later[tensor_vertex(t)] || is_later[node_vertex(maker)] || is_counted[buffer]) continue;
    is_counted[buffer] = true;
    answer.kept_bytes += bytes;
  }
  return answer;
}

absl::flat_hash_set<const Node*> choose_recomputed(const LocalProgram& program,
                                                   std::span<Node* const> block,
                                                   std::span<const Value> wanted,
                                                   std::span<const Value> kept_anyway,
                                                   double price) {
  const CutProblem::Answer answer = CutProblem(program, block, wanted, kept_anyway).solve(price);
  absl::flat_hash_set<const Node*> chosen;
  for (size_t place = 0; place < block.size(); ++place) {
    if (answer.is_copied[place]) chosen.insert(block[place]);
  }
  return chosen;
}

}  // namespace graphshard
