#pragma once

#include <vector>

namespace graphshard {

// Finds a minimum cut by Dinic's algorithm.
class FlowNetwork {
 public:
  static constexpr int kSource = 0;
  static constexpr int kSink = 1;

  // The source and the sink count among the vertices.
  explicit FlowNetwork(int vertices) : first_arcs_(vertices, kNone) {}

  // A capacity may be infinite, unless all on a path from the source to the sink are.
  void add_edge(int from, int to, double capacity);
  // For each vertex, whether it is on the sink's side. Of equal cuts, that side is the smallest.
  std::vector<bool> cut();

 private:
  static constexpr int kNone = -1;

  // Arc `a ^ 1` is the reverse of arc `a`.
  struct Arc {
    int to;
    int next;
    double room;
  };

  bool measure_distances();
  void fill_shortest_paths();

  std::vector<int> first_arcs_;
  std::vector<Arc> arcs_;
  std::vector<int> distances_;  // To the sink, along arcs that have room.
};

}  // namespace graphshard
