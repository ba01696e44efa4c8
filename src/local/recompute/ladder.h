// Spends time on recomputation where it saves most, until few enough bytes are kept.
#pragma once

#include <absl/container/node_hash_map.h>

#include "local/recompute/min_cut.h"

namespace graphshard {

// A block's answers at rising prices. The first copies nothing, and each keeps less than the last.
using Ladder = std::vector<CutProblem::Answer>;

// Layers repeat, so each problem is solved once.
class Ladders {
 public:
  const Ladder& of(CutProblem problem);

 private:
  absl::node_hash_map<CutProblem, Ladder> known_;
};

// What the stages keep of one region's activations.
class Budget {
 public:
  // A stage keeps those of `in_flight[stage]` runs of the region at once.
  explicit Budget(std::vector<double> in_flight)
      : in_flight_(std::move(in_flight)), kept_(in_flight_.size()) {}

  // Bytes that stay whatever is chosen.
  void add_fixed(int stage, double bytes) { kept_[stage] += in_flight_[stage] * bytes; }
  // A block that runs so many times. Returns its number. Of equal steps, the earliest is taken.
  size_t add_block(int stage, const Ladder& ladder, double runs = 1);

  // An answer for each block, so that no stage keeps more than `share` of what the fullest would.
  std::vector<const CutProblem::Answer*> choose(double share) const;

 private:
  struct Step {
    double time_per_byte;
    size_t block;
    int stage;
    double saved_bytes;
    const CutProblem::Answer* answer;
  };

  std::vector<double> in_flight_;
  std::vector<double> kept_;  // By stage, before any step.
  std::vector<const CutProblem::Answer*> first_answers_;
  std::vector<Step> steps_;
};

}  // namespace graphshard
