#include "local/recompute/flow_network.h"

#include <utility>

#include "support/lists.h"

namespace graphshard {

void FlowNetwork::add_edge(int from, int to, double capacity) {
  const auto arc = static_cast<int>(arcs_.size());
  arcs_.push_back({to, std::exchange(first_arcs_[from], arc), capacity});
  arcs_.push_back({from, std::exchange(first_arcs_[to], arc + 1), 0});
}

std::vector<bool> FlowNetwork::cut() {
  while (measure_distances()) fill_shortest_paths();
  return mapped(distances_, [](int distance) { return distance != kNone; });
}

// Returns whether the source still reaches the sink.
bool FlowNetwork::measure_distances() {
  distances_.assign(first_arcs_.size(), kNone);
  distances_[kSink] = 0;
  std::vector<int> reached = {kSink};
  for (size_t next = 0; next < reached.size() && distances_[kSource] == kNone; ++next) {
    for (int arc = first_arcs_[reached[next]]; arc != kNone; arc = arcs_[arc].next) {
      const int from = arcs_[arc].to;
      if (distances_[from] != kNone || arcs_[arc ^ 1].room == 0) continue;
      distances_[from] = distances_[reached[next]] + 1;
      reached.push_back(from);
    }
  }
  return distances_[kSource] != kNone;
}

void FlowNetwork::fill_shortest_paths() {
  std::vector<int> untried = first_arcs_;
  std::vector<int> path;
  const auto room_of = [&](int arc) { return arcs_[arc].room; };
  while (untried[kSource] != kNone) {
    const int at = path.empty() ? kSource : arcs_[path.back()].to;
    int& arc = untried[at];
    if (at == kSink) {
      const auto narrowest = std::ranges::min_element(path, {}, room_of);
      const double flow = room_of(*narrowest);
      for (const int each : path) {
        arcs_[each].room -= flow;
        arcs_[each ^ 1].room += flow;
      }
      path.erase(narrowest, path.end());
    } else if (arc == kNone) {
      distances_[at] = kNone;
      path.pop_back();
    } else if (room_of(arc) > 0 && distances_[arcs_[arc].to] == distances_[at] - 1) {
      path.push_back(arc);
    } else {
      arc = arcs_[arc].next;
    }
  }
}

}  // namespace graphshard
