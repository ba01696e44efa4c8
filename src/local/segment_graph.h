#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include <span>
#include <vector>

#include "local/value_sizes.h"

namespace graphshard {

// A segment's nodes and the buffers that they make, by number. It knows nothing of what lies
// outside, so equal segments get equal orders.
class SegmentGraph {
 public:
  using Numbers = absl::InlinedVector<int, 4>;
  struct Member {
    bool is_kernel = false;
    bool is_goal = false;  // Something outside needs it, or nothing does.
    int depth = 0;
    Numbers sources = {};
    Numbers users = {};
    Numbers reads = {};  // Buffers.
    Numbers makes = {};
  };
  struct Buffer {
    double bytes;
    bool leaves = false;
    Numbers readers = {};
  };

  SegmentGraph(std::span<Node* const> nodes, const ValueSizes& sizes);

  // A write copies a variable whose old value is still to be read. Adds edges against that.
  void put_writes_after_readers(std::span<Node* const> nodes);

  std::vector<Member> members;
  std::vector<Buffer> buffers;

 private:
  void link(int source, int user);
  void add_operands(int n, const Node& node);
  void add_results(int n, Node& node, const ValueSizes& sizes);
  // -1 for a tensor from outside.
  int buffer_of(Value value) const;

  absl::flat_hash_map<const Node*, int> numbers_;
  std::vector<size_t> first_results_;  // By member, into `result_buffers_`.
  std::vector<int> result_buffers_;
};

}  // namespace graphshard
