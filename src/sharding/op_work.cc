#include "sharding/op_work.h"

#include "ops/recurrent_layer.h"
#include "ops/traits.h"
#include "ops/window_geometry.h"

namespace graphshard {
namespace {

class WorkCounter {
 public:
  WorkCounter(ProgramFacts& facts, Node& node, const Assignment& assignment, const Mesh& mesh)
      : facts_(facts), node_(node), rule_(facts.rule(node)), shares_(rule_.factors.size(), 1) {
    for (size_t f = 0; f < assignment.size(); ++f) {
      if (assignment[f].is_replicated()) continue;
      shares_[f] = largest_share(size(rule_.factors[f].size), size(assignment[f].unit),
                                 mesh.num_shards(assignment[f].axes));
    }
  }

  OpWork count(const OpTraits& traits) const {
    OpWork work{.bytes = bytes_moved(traits.work)};
    if (traits.work == Work::kProduct) count_product(work);
    if (traits.work == Work::kConvolution) count_convolution(work);
    if (rule_.handler.starts_with("recurrent_layer")) count_recurrence(work);
    if (traits.cpu_cost.operations > 0)
      work.cpu_operations =
          traits.cpu_cost.operations * std::max(elements(0), elements(node_.num_inputs()));
    work.is_half = work.operations > 0 && byte_size(node_.output().type()) == 2;
    return work;
  }

 private:
  double size(Dim dim) const {
    return dim.is_static() ? static_cast<double>(dim.scale) : facts_.symbols().estimate(dim);
  }

  double elements(int tensor, std::span<const Dim> sizes) const {
    const bool has_factors = tensor < std::ssize(rule_.tensors);
    double count = 1;
    for (int d = 0; d < std::ssize(sizes); ++d) {
      const int factor = has_factors ? rule_.factor_of(tensor, d) : kWhole;
      count *= size(sizes[d]) * (factor == kWhole ? 1 : shares_[factor]);
    }
    return count;
  }

  double elements(int tensor) const {
    return elements(tensor, facts_.of(tensor_of(node_, tensor)).dims);
  }

  double bytes_moved(Work kind) const {
    constexpr double kTypicalElement = 4;
    const int operands = node_.num_inputs();
    double bytes = 0;
    for (int t = kind == Work::kGathers ? operands : 0; t < operands + node_.num_outputs(); ++t) {
      const Value tensor = tensor_of(node_, t);
      const Facts& known = facts_.of(tensor);
      if (!known.is_handle()) {
        bytes += elements(t, known.dims) * element_bytes(tensor.type());
      } else if (kind == Work::kStreams && rule_.holds_elements(t)) {
        bytes += 2 * kTypicalElement * elements(t, facts_.laid_out_sizes(tensor));
      }
    }
    return bytes * (kind == Work::kGathers ? 2 : kind == Work::kUpdatesRows ? 3 : 1);
  }

  void count_product(OpWork& work) const {
    // A CPU's kernel first copies its operands into blocks, which is what makes thin products slow.
    constexpr double kToPackAnElement = 60;
    for (int i = 0; i < node_.num_inputs(); ++i)
      work.cpu_operations += kToPackAnElement * elements(i);
    work.operations = 2 * elements(node_.num_inputs());
    for (size_t f = 0; f < shares_.size(); ++f) {
      if (rule_.factors[f].reduction != Reduction::kNone)
        work.operations *= size(rule_.factors[f].size) * shares_[f];
    }
  }

  // Each feature is a sum over the filter's taps and the channels that it reads.
  void count_convolution(OpWork& work) const {
    const WindowRoles roles = window_roles(node_.op());
    const std::span<const Dim> filter = facts_.of(tensor_of(node_, roles.filter)).dims;
    const size_t feature_dimensions = roles.is_depthwise ? 2 : 1;
    if (filter.size() < feature_dimensions) return;
    const double features = elements(roles.features[0]);
    const double terms = elements(roles.filter, filter.first(filter.size() - feature_dimensions));
    work.operations = 2 * features * terms;
    if (!node_.op().starts_with("Conv") || node_.op().find("Backprop") == std::string_view::npos)
      return;
    // The gradients lay out the patches of as many images at a time as fit in this.
    constexpr double kMostScratch = 30 << 20;
    const double places = features * terms / std::max(elements(roles.filter), 1.0);
    const double patch_bytes = places * terms * element_bytes(node_.output().type());
    work.cpu_scratch_bytes = std::min(patch_bytes, kMostScratch);
    // The filter's gradient reads the patches across their rows.
    constexpr double kToTransposeAnElement = 80;
    if (node_.op().find("Filter") != std::string_view::npos)
      work.cpu_operations = kToTransposeAnElement * places * terms;
  }

  // Each step of each row multiplies by all the weights, and its gradient does so twice.
  void count_recurrence(OpWork& work) const {
    const std::span<const Dim> input = facts_.of(node_.input(RecurrentOperands::kInput)).dims;
    if (input.empty()) return;
    const double steps = elements(RecurrentOperands::kInput, input.first(2));
    const double products = rule_.handler.ends_with("grad") ? 2 : 1;
    work.operations = 2 * products * steps * elements(RecurrentOperands::kWeights);
  }

  ProgramFacts& facts_;
  Node& node_;
  const Rule& rule_;
  absl::InlinedVector<double, 8> shares_;  // By factor.
};

}  // namespace

OpWork work_of(ProgramFacts& facts, Node& node, const Assignment& assignment, const Mesh& mesh) {
  const OpTraits& traits = traits_of(node);
  if (traits.work == Work::kNone) return {};
  const auto* owned = std::ranges::find_if(assignment, &Split::is_owned);
  if (owned == assignment.end()) return WorkCounter(facts, node, assignment, mesh).count(traits);
  // One place does all of it, and each place has its share of such ops.
  Assignment at_owner = assignment;
  at_owner[owned - assignment.begin()] = {owned->axes.after(1)};
  OpWork work = WorkCounter(facts, node, at_owner, mesh).count(traits);
  for (double* amount : {&work.bytes, &work.operations, &work.cpu_operations})
    *amount /= mesh.num_shards(owned->axes.first(1));
  return work;
}

OpWork streaming_work(const Node& node, double bytes, double elements) {
  const OpTraits& traits = traits_of(node);
  if (traits.work == Work::kNone) return {};
  return {.bytes = bytes, .cpu_operations = traits.cpu_cost.operations * elements};
}

}  // namespace graphshard
