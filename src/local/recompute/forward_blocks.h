#pragma once

#include "local/recompute/gates.h"
#include "local/recompute/ladder.h"

namespace graphshard {

// Of a node without a device set, 0.
int stage_of(const Node& node);

// A region's forward pass in blocks, and what its backward pass wants of each.
class ForwardBlocks {
 public:
  // `in_flight` is by stage, as a `Budget`'s is.
  ForwardBlocks(const LocalProgram& program, const Sweep& sweep, const Gates& gates,
                std::span<const double> in_flight, bool is_for_gpus);

  void add_to(Budget& budget, Ladders& ladders);
  // The nodes that the budget's answers copy, each with its block.
  absl::flat_hash_map<const Node*, size_t> chosen(
      std::span<const CutProblem::Answer* const> answers) const;

  // Whether the value is a buffer that the forward pass fills, or a view of one.
  bool is_activation(Value value) const { return numbers_.contains(value); }

 private:
  static constexpr int kNone = -1;
  static constexpr int kSeveral = -2;

  struct Buffer {
    Value value;
    double bytes;
    int made;
    int last_read = made;
    bool is_wanted = false;  // By the backward pass, on the devices that made it.
    bool is_pinned = false;  // It stays even so: it is a result, or wanted by another stage.
    int reader = kNone;      // The later block that reads it.
    double working_bytes = 0;
  };
  struct Block {
    std::vector<Node*> nodes;
    int stage;
    std::vector<Value> wanted = {};
    std::vector<Value> kept_anyway = {};
    std::vector<Value> charged = {};
    size_t number = 0;  // In the budget.
  };

  void note_buffers();
  void note_use(Use use, Buffer& buffer);
  void cut(std::span<const double> in_flight);
  void cut_run(size_t first, size_t last, int begin, int end, double in_flight);
  void note_crossings();
  void state_needs();
  bool is_frozen(const Node& node) const;

  const LocalProgram& program_;
  const Sweep& sweep_;
  const Gates& gates_;
  bool is_for_gpus_;
  std::vector<Buffer> buffers_;                 // In order.
  absl::flat_hash_map<Value, size_t> numbers_;  // Of each value's buffer.
  std::vector<Value> wanted_;
  absl::flat_hash_set<Value> taken_again_;     // Buffers of any kind, by the backward pass.
  std::vector<std::pair<int, double>> fixed_;  // A stage, and bytes that it keeps in any case.
  absl::flat_hash_set<std::pair<Value, int>> received_;
  std::vector<Block> blocks_;
  std::vector<int> block_at_;  // By place in the forward pass.
  size_t copied_blocks_ = 0;
};

}  // namespace graphshard
