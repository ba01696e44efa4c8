// The ops that graphshard has a description of.
#pragma once

#include <string>
#include <vector>

namespace graphshard {

struct OpList {
  // Ops that share a description.
  struct Row {
    std::string family;
    std::vector<std::string> ops;
    std::string description;  // In the notation, or in words.
    bool is_notation;
    bool splits;  // If not, it gives only the results' shapes.
  };

  std::vector<Row> rows;

  std::string to_text() const;
  std::string to_json() const;
  // The page docs/ops.md.
  std::string to_markdown() const;
};

OpList list_ops();

}  // namespace graphshard
