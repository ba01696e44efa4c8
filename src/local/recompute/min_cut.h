// Chooses between keeping a block's values and computing them again. Each value that is wanted
// later is either kept, or its node is copied and wants its own operands. The cheapest way to end
// all those chains is a minimum cut.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <span>
#include <vector>

#include "local/program.h"

namespace graphshard {

// Whether a copy gives the same results and does nothing else.
bool may_be_recomputed(const Node& node);

// A copy without edges, with `kRecomputedAttr` and the original's shapes and work.
Node* add_recomputation(LocalProgram& program, Node& original, Graph& into);

// The nodes of `block`, which is in order, to copy so that `wanted` can be had later. Keeping one
// byte is as bad as the time to move `price` bytes: element-wise ops are copied from about 4 on,
// and nearly all at 4,096. Values from outside the block are free, as are those that
// `bytes_to_keep` calls so: a constant or a size is never chosen. Call `infer_local_shapes` first.
absl::flat_hash_set<const Node*> choose_recomputed(const LocalProgram& program,
                                                   std::span<Node* const> block,
                                                   std::span<const Value> wanted,
                                                   std::span<const Value> kept_anyway,
                                                   double price);

// The same question in numbers alone, so that equal blocks ask equal questions.
class CutProblem {
 public:
  struct Answer {
    std::vector<bool> is_copied;  // By place in the block.
    double time = 0;
    double kept_bytes = 0;
  };

  // `charged` are values from outside that would be kept only for this block's copies.
  CutProblem(const LocalProgram& program, std::span<Node* const> block,
             std::span<const Value> wanted, std::span<const Value> kept_anyway,
             std::span<const Value> charged = {});

  Answer solve(double price) const;

  bool operator==(const CutProblem&) const = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const CutProblem& p) {  // NOLINT: the name is Abseil's.
    return Hash::combine(std::move(hash), p.times_, p.operands_, p.wanted_);
  }

 private:
  static constexpr int kOutside = -1;

  // One that costs something to keep.
  struct Tensor {
    int maker;
    int buffer;  // The first tensor that lies in the same one.
    double bytes;

    bool operator==(const Tensor&) const = default;
  };

  std::vector<double> times_;  // By place. Infinite for a node that may not be copied.
  std::vector<Tensor> tensors_;
  std::vector<std::pair<int, int>> operands_;  // A node's place, and a tensor that it takes.
  std::vector<int> wanted_;
};

}  // namespace graphshard
