#pragma once

#include <absl/container/flat_hash_map.h>

#include "local/program.h"

namespace graphshard {

// What one stage does with one lag, while it is being made into a conditional: see `kLagAttr`.
class Task {
 public:
  Task(LocalProgram& program, Graph& body, DeviceSet devices, int lag);

  DeviceSet devices() const { return devices_; }
  int lag() const { return lag_; }
  // The branch that does the work.
  Function& work() const { return work_; }
  bool holds(const Node& node) const { return &node.graph() == &work_.body(); }

  // A value of the loop's body, as the work sees it.
  Value take(Value outer);
  // The same for an operand that `set_operand` gives later, as another task has yet to make it.
  int add_operand(DataType type);
  Value arg(int operand) const { return work_.args()[operand]->output(); }
  void set_operand(int operand, Value outer) { operands_[operand] = outer; }
  // Returns the result's number. An idle task passes on its argument `otherwise`, or gives an empty
  // tensor.
  int give(Value inner, Value otherwise = {});

  // Makes the conditional, once all operands are there. It begins only when `turn` has come, and
  // its last result is the next task's turn.
  Node* finish(Value is_active, Value turn, std::string_view name);
  Value result(int number) const { return conditional_->output(number); }

 private:
  void hold_to_turn(Value turn, Value next);

  LocalProgram& program_;
  Graph& body_;
  DeviceSet devices_;
  int lag_;
  Function& idle_;
  Function& work_;
  std::vector<Value> operands_;
  absl::flat_hash_map<Value, Value> args_;
  absl::flat_hash_map<const Node*, Value> idle_args_;
  absl::flat_hash_map<Value, int> results_;
  Node* conditional_ = nullptr;
};

}  // namespace graphshard
