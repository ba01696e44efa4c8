// Writes one region of a local program.
//
// XLA needs one static shape for all devices, and shards may be uneven. So where the lanes' shapes
// differ they *part*: each group of lanes gets an arm of a `case`, and computes there on its own
// sizes. Values are padded only to leave the arms, for a collective, a loop or a result. No op's
// translation ever computes on padding.
#pragma once

#include "backend/stablehlo/entry_state.h"

namespace graphshard::hlo {

struct Translation;

struct Arm {
  Block block;
  // Those that may take it.
  Lanes lanes;
  Items results = {};
};

// The index picks the arm. All have equally many results.
Items write_case(Code& code, X index, std::vector<Arm>& arms);

class Scope {
 public:
  explicit Scope(EntryState& own, const Scope* outer = nullptr) : entry(own), outer_(outer) {}

  Items write(Function& region, const Items& arguments);
  // For a caller who orders the nodes. Nothing may be asked of the scope before `join`.
  void write(Node& node);
  void join();

  // Absent if it was not kept.
  Item value(Value value) const;
  void define(Value value, Item item) { values_[value] = std::move(item); }
  Item state(int slot) const;
  void set_state(int slot, Item item) { written_[slot] = std::move(item); }
  bool has_written(int slot) const;
  const std::map<int, Item>& written() const { return written_; }

  // The call fails unless it holds.
  void require(X holds, const Node& node, std::string_view message);
  // From here on, all devices know whether any has failed.
  void agree_on_failure();

  EntryState& entry;

 private:
  class NodeOp;
  // An arm that is still being written. A slot's key has no node.
  struct OpenArm : Arm {
    absl::flat_hash_map<Value, Item> values;
  };

  void write_node(Node& node);
  void translate(Node& node, const Translation& translation);
  void apply(Node& node, const Translation& translation, OpenArm* arm);
  bool needs_arms(const Node& node) const;
  bool is_still_needed(Value value) const;

  const Scope* outer_;
  absl::flat_hash_map<Value, Item> values_;
  std::map<int, Item> written_;
  absl::flat_hash_set<const Node*> done_;
  std::vector<OpenArm> arms_;
  // What the arms have made, in order.
  std::vector<Value> parted_;
  absl::flat_hash_set<Value> is_parted_;
  uint32_t agreed_failure_ = 0;
};

}  // namespace graphshard::hlo
