// The condition under which a node of a graph with Switch and Merge runs.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>
#include <tuple>
#include <vector>

#include "ir/graph.h"

namespace graphshard {

struct Predicate {
  Value value;
  int branches;
  bool is_index;  // An int32 that picks a branch; else a bool, for which branch 1 is true.
};

// That a predicate picks a branch.
struct Choice {
  const Predicate* predicate;
  int branch;

  bool operator==(const Choice&) const = default;
};

// All of some choices, outermost first. A predicate is computed under the choices before its own.
struct Guard {
  std::vector<Choice> choices;
  bool is_never = false;

  size_t depth() const { return choices.size(); }
  // -1 if the guard does not depend on `predicate`.
  int branch_of(const Predicate* predicate) const;
  bool implies(const Guard& other) const;
};

// Owns guards. Those with the same choices in the same order are one object.
class GuardPool {
 public:
  const Guard* always() const { return &always_; }
  const Predicate* predicate(Value value, int branches, bool is_index);

  const Guard* with(const Guard* guard, Choice choice);
  const Guard* without(const Guard* guard, const Predicate* predicate);
  const Guard* both(const Guard* a, const Guard* b);
  // The choices that `a` and `b` share.
  const Guard* common(const Guard* a, const Guard* b);

 private:
  const Guard* appended(const Guard* guard, Choice choice);

  Guard always_;
  Guard never_ = {{}, true};
  std::deque<Guard> guards_;
  std::deque<Predicate> predicates_;
  absl::flat_hash_map<std::tuple<Value, int, bool>, const Predicate*> known_predicates_;
  absl::flat_hash_map<std::tuple<const Guard*, const Predicate*, int>, const Guard*> known_guards_;
};

}  // namespace graphshard
