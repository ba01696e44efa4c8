// How often a loop runs, from the few scalars that its condition is computed from.
#pragma once

#include "backend/stablehlo/scope.h"

namespace graphshard::hlo {

struct TripCount {
  int64_t most;
  bool is_exact;
};

class Condition {
 public:
  // `body` is written, and knows only what holds in every iteration.
  Condition(const Scope& body, Node& loop, const Items& initial);

  bool depends_on_data() const { return depends_on_data_; }
  // Nothing if it finds no bound.
  std::optional<TripCount> count() const;

 private:
  bool can_follow(Node& node) const;

  const Scope& body_;
  Function& region_;
  const Items& initial_;
  // The places of the carried values that it needs, and the nodes between them, in order.
  std::vector<int> carried_;
  std::vector<Node*> nodes_;
  bool depends_on_data_ = false;
};

}  // namespace graphshard::hlo
