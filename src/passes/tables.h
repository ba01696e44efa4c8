// Hash tables live on the first device's host, unless they are split by key.
#pragma once

#include "analysis/program.h"

namespace graphshard {

struct Table {
  // Its shared name comes first, then those of its node and of its keys in a checkpoint.
  std::vector<std::string> names;
  std::vector<Node*> handles = {};
  std::vector<std::string> checkpoint_keys = {};
  // The constants and the files that it is filled from.
  int64_t constant_bytes = 0;
  std::vector<Value> files = {};
};

std::vector<Table> find_tables(const Program& program);

// Gives each of the devices a table of its own, for the keys that hash to it. Checkpoints still
// hold one table. It is an Error if the table cannot be split.
void split_by_key(const Table& table, std::span<const int> devices);

}  // namespace graphshard
