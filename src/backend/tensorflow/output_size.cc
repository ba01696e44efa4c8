#include "backend/tensorflow/output_size.h"

#include "backend/tensorflow/bucket.h"
#include "local/devices.h"
#include "local/schedule.h"
#include "model/file_format.h"
#include "support/error.h"
#include "support/text.h"
#include "target/copy_levels.h"

namespace graphshard {
namespace {

// Of one device, on average.
struct Parts {
  double calls = 0;
  double edges = 0;
};

class GraphSize {
 public:
  GraphSize(const LocalProgram& program, const Target& target)
      : program_(program), target_(target) {}

  double bytes_of(Function& region) const {
    // A call for a GPU has many attrs. Names are long only for the CPUs of a cluster.
    const bool has_long_names = !target_.has_gpus && !target_.is_one_site();
    const double call_bytes = target_.has_gpus ? 200 : has_long_names ? 130 : 50;
    const double edge_bytes = has_long_names ? 48 : 11;
    double bytes = 0;
    for (const Step& step : program_.schedules.at(&region)) {
      Node& first = *step.nodes[0];
      if (step.kind == Step::Kind::kJoint) {
        for (Function* inner : regions_of(first)) bytes += bytes_of(*inner);
        if (has_regions(first)) bytes += bytes_of_interface(first);
        continue;
      }
      const Parts parts =
          step.kind == Step::Kind::kSegment ? of_segment(step) : of_collective(step);
      bytes += (parts.calls * call_bytes + parts.edges * edge_bytes) * target_.num_devices() /
               target_.mesh.num_shards(devices_of(step).axes);
    }
    return bytes;
  }

 private:
  // Each device's value is an argument of a loop, or has a node in each branch and one after them.
  double bytes_of_interface(Node& owner) const {
    constexpr double kBytesOfANode = 110;
    const auto devices = [&](DeviceSet set) {
      return target_.num_devices() / target_.mesh.num_shards(set.axes);
    };
    double nodes = 0;
    for (int i = 0; owner.is(kLoopOp) && i < owner.num_inputs(); ++i)
      nodes += devices(devices_taking(owner, i));
    for (int r = 0; !owner.is(kLoopOp) && r < owner.num_outputs(); ++r)
      nodes += static_cast<double>(regions_of(owner).size() + 1) *
               devices(devices_holding(owner.output(r)));
    return nodes * kBytesOfANode;
  }

  static Parts of_segment(const Step& step) {
    const absl::flat_hash_set<const Node*> members(step.nodes.begin(), step.nodes.end());
    absl::flat_hash_set<Value> operands;
    for (const Node* node : step.nodes) {
      for (const Value input : node->inputs()) {
        if (!members.contains(input.node) && !is_rematerialized(*input.node))
          operands.insert(input);
      }
    }
    return {1, static_cast<double>(operands.size())};
  }

  Parts of_collective(const Step& step) const {
    const Node& first = *step.nodes[0];
    if (first.is(kPermuteOp) || first.is(kSendRecvOp)) return {};
    const int size = group_size(first, target_.mesh);
    const auto tensors = static_cast<double>(step.nodes.size());
    if (!target_.has_gpus) return {0, tensors * (first.is(kAllToAllOp) ? size : 1)};
    std::vector<size_t> positions(step.nodes.size());
    std::iota(positions.begin(), positions.end(), 0);
    Parts parts{0, tensors};
    for (const std::vector<size_t>& bucket : Bucket::fill(step.nodes, positions, size)) {
      double bytes = 0;
      for (const size_t i : bucket) bytes += whole_bytes(*step.nodes[i], size);
      const bool is_direct = bytes > kLargestCentralCollective && !target_.uses_collective_ops;
      parts.calls += is_direct ? 1 : 2;
      for (const int level : is_direct ? copy_levels(size, size) : std::vector<int>()) {
        const int rounds = first.is(kAllReduceOp) ? 2 : 1;
        parts.calls += rounds;
        parts.edges += rounds * level;
      }
    }
    return parts;
  }

  const LocalProgram& program_;
  const Target& target_;
};

}  // namespace

void check_output_size(const LocalProgram& program, const Target& target) {
  // Most programs would fit if each node were a call of its own.
  constexpr size_t kMostBytesForANode = 2000;
  size_t nodes = 0;
  for (Function* region : regions_in(program)) nodes += region->body().size();
  if (nodes * target.num_devices() * kMostBytesForANode < kLargestMessage) return;
  double bytes = 0;
  for (const Entry& entry : program.entries)
    bytes += GraphSize(program, target).bytes_of(*entry.function);
  if (bytes <= kLargestMessage) return;
  fail(
      "for {} devices the graph would take about {}, and TensorFlow reads no protobuf file past "
      "2 GiB. It grows with the devices and the collectives: use fewer devices, or a plan with "
      "fewer collectives",
      target.num_devices(), format_bytes(bytes));
}

}  // namespace graphshard
