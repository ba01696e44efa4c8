#include "local/pacing.h"

#include <map>

#include "local/devices.h"
#include "local/host_steps.h"
#include "local/host_work.h"

namespace graphshard {
namespace {

// The step that first needs each node, by id. The region's results come after the last.
std::vector<size_t> first_uses(Function& region, const std::vector<Step>& steps) {
  std::vector<size_t> firsts(region.body().id_limit(), steps.size());
  for (size_t s = steps.size(); s-- > 0;) {
    for (const Node* node : steps[s].nodes)
      for_each_source(*node, [&](const Node& source) { firsts[source.id()] = s; });
  }
  return firsts;
}

double bytes_when_whole(const Node& collective, const Mesh& mesh) {
  const int pieces = collective.is(kAllGatherOp) ? mesh.num_shards(axes_of(collective)) : 1;
  return static_cast<double>(collective.attr(kBytesAttr).integer()) * pieces;
}

void add_in_buckets(std::span<Node* const> nodes, const Mesh& mesh, std::vector<Step>& steps) {
  size_t open = SIZE_MAX;
  double load = 0;
  for (Node* node : nodes) {
    const double bytes = bytes_when_whole(*node, mesh);
    if (bytes > kLargestBucket) {
      steps.push_back({Step::Kind::kCollective, {node}});
      continue;
    }
    if (open == SIZE_MAX || load + bytes > kLargestBucket) {
      open = steps.size();
      steps.push_back({Step::Kind::kCollective, {}});
      load = 0;
    }
    steps[open].nodes.push_back(node);
    load += bytes;
  }
}

std::vector<Step> in_buckets(Function& region, std::vector<Step> steps, const Mesh& mesh) {
  constexpr double kWorthAStep = 512 << 10;
  const std::vector<size_t> firsts = first_uses(region, steps);
  const auto first_use = [&](const Node* node) { return firsts[node->id()]; };
  std::vector<Step> cut;
  size_t next_segment = 0;
  for (size_t s = 0; s < steps.size(); ++s) {
    std::vector<Node*>& nodes = steps[s].nodes;
    if (steps[s].kind != Step::Kind::kCollective) {
      cut.push_back(std::move(steps[s]));
      continue;
    }
    next_segment = std::max(next_segment, s);
    while (next_segment < steps.size() && !is_device_segment(steps[next_segment])) ++next_segment;
    std::ranges::stable_sort(nodes, {}, first_use);
    auto later = std::ranges::upper_bound(nodes, next_segment, {}, first_use);
    double later_bytes = 0;
    for (const Node* node : std::span(later, nodes.end()))
      later_bytes += bytes_when_whole(*node, mesh);
    if (later_bytes < kWorthAStep) later = nodes.end();
    add_in_buckets({nodes.begin(), later}, mesh, cut);
    add_in_buckets({later, nodes.end()}, mesh, cut);
  }
  return cut;
}

}  // namespace

bool is_device_segment(const Step& step) {
  return step.kind == Step::Kind::kSegment && !step.nodes[0]->has_attr(kAtSourceAttr) &&
         !step.nodes[0]->has_attr(kHostStepAttr);
}

void split_collective_steps(LocalProgram& program) {
  for (Function* region : regions_in(program)) {
    std::vector<Step>& steps = program.schedules.at(region);
    steps = in_buckets(*region, std::move(steps), program.mesh);
  }
}

std::vector<Flight> plan_flights(Function& region, const std::vector<Step>& steps) {
  const std::vector<size_t> firsts = first_uses(region, steps);
  std::vector<Flight> flights(steps.size());
  // The next two steps of each kind and stage. A sum that a layer waits for does not hurry a
  // bucket.
  std::map<std::tuple<FusionKey, bool, int>, std::pair<size_t, size_t>> followers;
  for (size_t s = steps.size(); s-- > 0;) {
    if (steps[s].kind != Step::Kind::kCollective) continue;
    size_t needed = steps.size();
    bool is_bucket = false;
    for (const Node* node : steps[s].nodes) {
      needed = std::min(needed, firsts[node->id()]);
      is_bucket |= node->has_attr(kBucketedAttr);
    }
    const Node& first = *steps[s].nodes[0];
    auto& [next, after_next] =
        followers
            .try_emplace({fusion_key(first), is_bucket, devices_of(first).place}, steps.size(),
                         steps.size())
            .first->second;
    flights[s] = {std::min(needed, next),
                  std::min(needed, first.is(kAllReduceOp) ? after_next : next)};
    after_next = std::exchange(next, s);
  }
  return flights;
}

std::vector<std::vector<size_t>> flights_due(const std::vector<Flight>& flights) {
  std::vector<std::vector<size_t>> due(flights.size() + 1);
  for (size_t s = 0; s < flights.size(); ++s) {
    if (flights[s].halfway < flights[s].landing) due[flights[s].halfway].push_back(s);
    if (flights[s].landing > s) due[flights[s].landing].push_back(s);
  }
  return due;
}

}  // namespace graphshard
