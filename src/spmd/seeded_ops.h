#pragma once

#include <absl/container/flat_hash_map.h>

#include <string>

#include "analysis/program.h"

namespace graphshard {

// The seeded random ops of a program. Each entry has its own copy of one that several run, and
// those copies are known by their names.
class SeededOps {
 public:
  struct Stream {
    int64_t number;
    int64_t entry;   // The number of this copy's entry.
    bool is_shared;  // Another entry has a copy.
  };

  explicit SeededOps(const Program& program);

  int64_t num_streams() const { return std::ssize(streams_); }
  Stream stream_of(const Node& node) const;
  // For an op whose copies would each start the stream anew.
  void refuse_if_shared(const Node& node) const;

 private:
  struct Users {
    int64_t number;
    int first_entry;
    int last_entry;
  };

  void add(Function& region, int entry);

  const Program& program_;
  absl::flat_hash_map<std::string_view, Users> streams_;
  absl::flat_hash_map<const Graph*, int> entries_;
};

}  // namespace graphshard
