#pragma once

#include <absl/container/flat_hash_map.h>

#include <vector>

#include "analysis/program.h"

namespace graphshard {

// Which of an entry's results need each of its nodes, as a Session may fetch only some of them.
class ResultNeeds {
 public:
  explicit ResultNeeds(const Program& program);

  // Whether each result that needs `node` needs `source` too. That is so in a loop or a branch,
  // which runs as a whole.
  bool comes_with(const Node& source, const Node& node);
  // An entry's arguments, with those that more results need first.
  std::vector<Node*> args_by_need(Function& entry);

 private:
  // A bit for each result, by the nodes' ids. Empty unless the graph is an entry with several.
  const std::vector<uint64_t>& masks_of(const Graph& graph);

  absl::flat_hash_map<const Graph*, std::vector<uint64_t>> masks_;
};

}  // namespace graphshard
