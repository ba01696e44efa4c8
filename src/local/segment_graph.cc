#include "local/segment_graph.h"

#include "local/host_work.h"

namespace graphshard {

SegmentGraph::SegmentGraph(std::span<Node* const> nodes, const ValueSizes& sizes)
    : members(nodes.size()), numbers_(nodes.size()), first_results_(nodes.size()) {
  buffers.reserve(nodes.size());
  for (int n = 0; n < std::ssize(nodes); ++n) numbers_[nodes[n]] = n;
  for (int n = 0; n < std::ssize(nodes); ++n) {
    members[n].is_kernel = sizes.is_kernel(*nodes[n]);
    add_operands(n, *nodes[n]);
    add_results(n, *nodes[n], sizes);
  }
}

void SegmentGraph::link(int source, int user) {
  members[user].sources.push_back(source);
  members[source].users.push_back(user);
}

int SegmentGraph::buffer_of(Value value) const {
  const int member = value_or(numbers_, value.node, -1);
  return member < 0 ? -1 : result_buffers_[first_results_[member] + value.index];
}

void SegmentGraph::add_operands(int n, const Node& node) {
  Member& own = members[n];
  const auto follow = [&](const Node* from) {
    const int source = value_or(numbers_, from, -1);
    if (source < 0) return source;
    link(source, n);
    own.depth = std::max(own.depth, members[source].depth + 1);
    return source;
  };
  for (const Value input : node.inputs()) {
    const int source = follow(input.node);
    const int buffer = source < 0 ? -1 : result_buffers_[first_results_[source] + input.index];
    if (buffer < 0 || is_one_of(buffer, own.reads)) continue;
    own.reads.push_back(buffer);
    buffers[buffer].readers.push_back(n);
  }
  for (const Node* control : node.controls()) follow(control);
}

void SegmentGraph::add_results(int n, Node& node, const ValueSizes& sizes) {
  Member& own = members[n];
  first_results_[n] = result_buffers_.size();
  const bool is_elsewhere = reads_variable(node) || node.has_attr(kOnHostAttr);
  for (int r = 0; r < node.num_outputs(); ++r) {
    if (is_view(node)) {
      result_buffers_.push_back(buffer_of(node.input(0)));
      continue;
    }
    own.makes.push_back(result_buffers_.emplace_back(static_cast<int>(buffers.size())));
    buffers.push_back({is_elsewhere ? 0 : sizes.of(node.output(r))});
  }
  own.is_goal = node.uses().empty();
  for (const Use use : node.uses()) {
    if (numbers_.contains(use.user)) continue;
    own.is_goal = true;
    const int buffer = use.is_control() ? -1 : buffer_of(use.value());
    if (buffer >= 0) buffers[buffer].leaves = true;
  }
}

// Edges close no cycle if they lead to a greater depth, or at the same depth from a node that
// writes nothing.
void SegmentGraph::put_writes_after_readers(std::span<Node* const> nodes) {
  const auto writes = [&](int n) { return declared_effect(*nodes[n]) == Effect::kWritesVariables; };
  absl::flat_hash_map<Value, Numbers> readers_by_handle;
  for (int n = 0; n < std::ssize(nodes); ++n) {
    if (!reads_variable(*nodes[n])) continue;
    const Numbers& own = buffers[members[n].makes[0]].readers;
    Numbers& all = readers_by_handle[nodes[n]->input(0)];
    all.insert(all.end(), own.begin(), own.end());
  }
  for (int write = 0; write < std::ssize(nodes) && !readers_by_handle.empty(); ++write) {
    if (!writes(write)) continue;
    for (const Value handle : nodes[write]->inputs()) {
      for (const int reader : value_or(readers_by_handle, handle)) {
        const int lead = members[write].depth - members[reader].depth;
        if (lead > 0 || (lead == 0 && !writes(reader))) link(reader, write);
      }
    }
  }
}

}  // namespace graphshard
