#pragma once

#include <string_view>
#include <vector>

#include "ops/op_context.h"

namespace graphshard {

// What a stateful op does beside computing its results. A stateful op that says nothing keeps its
// place among all other such ops.
enum class Effect : uint8_t {
  kDefault,
  kReadsVariables,
  kWritesVariables,
  kDrawsNumbers,
  // It runs once, on the first device; the description gives only its results' shapes.
  kRunsOnce,
  // The same, for a random op: it needs no place among the side effects.
  kDrawsOnce,
};

inline bool draws(Effect effect) {
  return effect == Effect::kDrawsNumbers || effect == Effect::kDrawsOnce;
}

inline bool uses_variables(Effect effect) {
  return effect == Effect::kReadsVariables || effect == Effect::kWritesVariables;
}

// Of a stateful random op: whether its numbers are the same in each session.
inline bool is_seeded(const Node& node) {
  return node.attr("seed").integer() != 0 || node.attr("seed2").integer() != 0;
}

using DescribeFunction = void (*)(OpContext&);

// One row of an op table: ops that share a description.
struct OpRow {
  OpRow(std::string_view names, std::string_view text, Effect side_effect = Effect::kDefault)
      : ops(names), notation(text), effect(side_effect) {}
  // `summary` stands for the code in docs/ops.md.
  OpRow(std::string_view names, DescribeFunction code, std::string_view summary,
        Effect side_effect = Effect::kDefault)
      : ops(names), notation(summary), describe(code), effect(side_effect) {}

  std::string_view ops;       // Separated by spaces.
  std::string_view notation;  // See notation.h.
  DescribeFunction describe = nullptr;
  Effect effect;
};

struct OpFamily {
  std::string_view name;
  std::vector<OpRow> rows;
};

const std::vector<OpFamily>& op_families();

// Null if no table has the op.
const OpRow* find_op_row(const Node& node);

inline Effect declared_effect(const Node& node) {
  const OpRow* row = find_op_row(node);
  return row == nullptr ? Effect::kDefault : row->effect;
}

// Raises NoRule where the node must run whole, and an Error where its shapes cannot fit.
void describe_op(const OpRow& row, OpContext& context);

}  // namespace graphshard
