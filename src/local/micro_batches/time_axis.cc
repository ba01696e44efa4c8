#include "local/micro_batches/time_axis.h"

#include "local/known_sizes.h"
#include "local/region_builder.h"
#include "local/replication.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

bool names_time(const Node& node, const Mesh& mesh) {
  return (is_collective(node) || node.is(kShardIndexOp)) &&
         (axes_of(node).mask() & mesh.time_axis().mask()) != 0;
}

// A collective among devices may move shards of a micro-batch. Their lengths stay known only if all
// micro-batches are alike.
void restate_known_sizes(Node& collective, const Mesh& mesh) {
  constexpr int kFirstAxis = 2;
  const int time = mesh.time_axis()[0];
  const int count = mesh.num_shards(mesh.time_axis());
  for (const std::string_view key : {kJoinedSplitAttr, kCutSplitAttr}) {
    std::vector<int64_t> split = collective.attr(key).integers();
    if (split.empty() || !is_one_of(time, std::span(split).subspan(kFirstAxis))) continue;
    if (split[kFirstAxis] != time || split[0] / split[1] % count != 0) {
      for (const auto stale : {kJoinedSplitAttr, kCutSplitAttr, kOperandShapeAttr})
        collective.remove_attr(stale);
      return;
    }
    split[0] /= count;
    split.erase(split.begin() + kFirstAxis);
    collective.set_attr(key, attr::integers(split));
  }
}

// Spells one node that names time, among other axes or in a way of its own, in simpler ones.
class Separation {
 public:
  Separation(Node& node, LocalProgram& program)
      : node_(node), program_(program), b_(node.graph(), node.name()) {
    b_.set_origin(node.origin());
    int before = 0;
    while (axes_[before] != time_[0]) ++before;
    parts_ = {axes_.after(before + 1), time_, axes_.first(before)};
  }

  Value run(bool defers_scatters) {
    if (node_.is(kShardIndexOp)) return index();
    const Value operand = node_.input(0);
    if (node_.is(kAllReduceOp)) return defers_scatters ? reduce_then_scatter() : reduce(operand);
    if (node_.is(kReduceScatterOp)) return own_piece(reduce(operand));
    if (node_.is(kPermuteOp)) return permute();
    const Value whole = gather(operand, joined_dimension(node_), bytes_);
    return node_.is(kAllToAllOp) ? own_piece(whole) : whole;
  }

 private:
  Value number(int64_t value) { return b_.integer(value, DataType::kInt64); }
  Value element(Value vector, Value place) {
    return b_.op("GatherV2", {vector, place, b_.integer(0)});
  }

  Value index() {
    Value sum;
    int64_t stride = 1;
    for (const AxisList axes : parts_) {
      if (axes.empty()) continue;
      Value term =
          b_.op(kShardIndexOp, {},
                {{"axes", attr::integers(axes.to_vector())}, {"T", attr::type(DataType::kInt64)}});
      if (stride > 1) term = b_.op("Mul", {term, number(stride)});
      sum = sum ? b_.op("AddV2", {sum, term}) : term;
      stride *= mesh_.num_shards(axes);
    }
    return sum;
  }

  Value collective(std::string_view op, Value operand, AxisList axes, double bytes, NewAttr attr) {
    constexpr double kLargestAttr = 1e18;
    if (axes.empty()) return operand;
    return b_.op(
        op, {operand},
        {std::move(attr),
         {"axes", attr::integers(axes.to_vector())},
         {kBytesAttr, attr::integer(static_cast<int64_t>(std::min(bytes, kLargestAttr)))}});
  }

  Value reduce_over(Value operand, AxisList axes) {
    return collective(kAllReduceOp, operand, axes, bytes_,
                      {"reduction", attr::copy(node_.attr("reduction"))});
  }

  Value reduce_over_devices(Value operand) {
    const Value total = reduce_over(operand, AxisList::of_mask(axes_.mask() & ~time_.mask()));
    for (const std::string_view key : {kBucketedAttr, kOperandShapeAttr}) {
      if (total != operand && node_.is(kAllReduceOp) && node_.has_attr(key))
        total.node->set_attr(key, node_.attr(key));
    }
    return total;
  }

  Value reduce(Value operand) {
    if (Node& source = *operand.node; source.is(kReduceScatterOp)) bucket_scatter(source);
    return reduce_over_devices(reduce_over(operand, time_));
  }

  // The partitioner marks only the last collective of a gradient.
  void bucket_scatter(Node& scatter) {
    if (node_.has_attr(kBucketedAttr) && axes_ == time_)
      scatter.set_attr(kBucketedAttr, scatter.attr(kBytesAttr));
  }

  // A sharded update scatters a gradient before it sums the rest.
  Value reduce_then_scatter() {
    Node& scatter = *node_.input(0).node;
    if (!scatter.is(kReduceScatterOp) || scatter.uses().size() > 1 ||
        reduction_of(scatter) != reduction_of(node_))
      return reduce(node_.input(0));
    const Value total = reduce_over(scatter.input(0), time_);
    total.node->set_attr(kBytesAttr, scatter.attr(kBytesAttr));
    scatter.set_input(0, total);
    bucket_scatter(scatter);
    return reduce_over_devices(scatter.output());
  }

  Value gather(Value operand, int64_t dimension, double bytes) {
    LocalShape shape = value_or(program_.shapes, operand);
    const LocalShape whole =
        node_.is(kAllGatherOp) ? value_or(program_.shapes, node_.output()) : LocalShape();
    for (const AxisList axes : parts_) {
      operand =
          collective(kAllGatherOp, operand, axes, bytes, {"dimension", attr::integer(dimension)});
      // The first shard is the longest, so several of those may be longer than the whole.
      if (!whole.empty() && !axes.empty()) {
        const int64_t own =
            shape.empty() ? whole[dimension] : shape[dimension] * mesh_.num_shards(axes);
        shape = whole;
        shape[dimension] = std::min(own, whole[dimension]);
        program_.shapes[operand] = shape;
      }
      bytes *= mesh_.num_shards(axes);
    }
    return operand;
  }

  // Of pieces with these lengths. GatherV2 needs no rank.
  Value piece(Value whole, Value lengths, Value place, int64_t dimension) {
    const Value end = element(b_.op("Cumsum", {lengths, b_.integer(0)}), place);
    const Value begin = b_.op("Sub", {end, element(lengths, place)});
    return b_.op("GatherV2",
                 {whole, b_.op("Range", {begin, end, number(1)}), b_.integer(dimension)});
  }

  Value own_piece(Value whole) {
    return piece(whole, node_.input(1), index(), cut_dimension(node_));
  }

  // The source may be another device at another time, and its tensor of any shape.
  Value permute() {
    const Value source =
        element(b_.integers(node_.attr("sources").integers(), DataType::kInt64), index());
    const Value shape =
        b_.op("Shape", {node_.input(0)}, {{"out_type", attr::type(DataType::kInt64)}});
    const Value shapes = gather(b_.op("ExpandDims", {shape, b_.integer(0)}), 0, sizeof(int64_t));
    const Value all = gather(b_.op("Reshape", {node_.input(0), b_.integers({-1})}), 0, bytes_);
    const Value lengths = b_.op("Prod", {shapes, b_.integer(1)});
    return b_.op("Reshape", {piece(all, lengths, source, 0), element(shapes, source)});
  }

  Node& node_;
  LocalProgram& program_;
  const Mesh& mesh_ = program_.mesh;
  Builder b_;
  AxisList time_ = mesh_.time_axis();
  AxisList axes_ = axes_of(node_);
  double bytes_ = static_cast<double>(node_.attr(kBytesAttr).integer());
  std::array<AxisList, 3> parts_;  // Of `axes_`, from the minor to the major.
};

// The dataflow that stands for a permute does not show along which axes its result is the same.
void state_axes_of_permutes(LocalProgram& program) {
  std::vector<Node*> permutes;
  for (Function* region : regions_in(program)) {
    for (Node* node : region->body().nodes()) {
      if (node->is(kPermuteOp) && names_time(*node, program.mesh)) permutes.push_back(node);
    }
  }
  if (permutes.empty()) return;
  const Replication replication(program);
  for (Node* permute : permutes)
    state_varying_axes(permute->output(), replication.varying_axes(permute->output()));
}

// A sharded update may also cast a replicated weight in shards, which is no reason to spare memory.
bool gathers_sharded_variable(Node& gather, const LocalProgram& program) {
  const std::vector<Node*> sources =
      reached_from({&gather}, [&](const Node& node, const auto& reach) {
        if (&node != &gather && has_trait(node, kReduces)) return;
        for (const Value input : node.inputs()) reach(*input.node);
      });
  return std::ranges::any_of(sources, [&](const Node* source) {
    const int variable = variable_number(*source);
    return variable >= 0 &&
           (program.variables[variable].layout.split_axes() & axes_of(gather).mask()) != 0;
  });
}

}  // namespace

bool is_along_time(const Node& node, const Mesh& mesh) {
  return names_time(node, mesh) && axes_of(node).size() == 1;
}

std::vector<Node*> gathers_to_repeat(Function& region, const LocalProgram& program) {
  double bytes = 0;
  std::vector<Node*> gathers;
  for (Node* node : region.body().nodes()) {
    const auto is_write = [](Use use) { return use.user->num_outputs() == 0; };
    if (!node->is(kAllGatherOp) || !node->has_attr(kBucketedAttr) ||
        std::ranges::all_of(node->uses(), is_write) || !gathers_sharded_variable(*node, program))
      continue;
    bytes += static_cast<double>(node->attr(kBucketedAttr).integer());
    gathers.push_back(node);
  }
  // As much as any loop keeps gathered: see hoisting.cc.
  return bytes > 2 * kLargestBucket ? gathers : std::vector<Node*>();
}

void separate_time_from_devices(LocalProgram& program) {
  const Mesh& mesh = program.mesh;
  if (mesh.time_axis().empty()) return;
  state_axes_of_permutes(program);
  for (Function* region : regions_in(program)) {
    // Where the weights cannot stay whole, nor can their gradients.
    const bool defers_scatters = gathers_to_repeat(*region, program).empty();
    for (Node* node : region_order(*region)) {
      if (!names_time(*node, mesh)) {
        if (is_collective(*node)) restate_known_sizes(*node, mesh);
        continue;
      }
      const Value simpler = Separation(*node, program).run(defers_scatters);
      program.give_shape(simpler, node->output());
      if (node->has_attr(kVariesAttr)) simpler.node->set_attr(kVariesAttr, node->attr(kVariesAttr));
      region->body().replace_all_uses(node, simpler.node);
      remove_node(program, *node);
    }
  }
}

}  // namespace graphshard
