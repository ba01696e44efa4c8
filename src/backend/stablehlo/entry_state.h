// What all regions of one module share: its lanes, its slots of state and its checks.
#pragma once

#include <map>

#include "local/program.h"
#include "stablehlo/item.h"

namespace graphshard::hlo {

// On an entry: the variables that have a value before it runs.
inline constexpr std::string_view kValuedAttr = "_valued";

// What the runner keeps between calls.
struct KeptState {
  enum class Kind : uint8_t { kVariable, kCounter, kEntropy };
  Kind kind;
  int variable;
  std::string name;
  Item argument;
};

class EntryState {
 public:
  // It holds the number of the first check that has failed, or `kNoFailure`.
  static constexpr int kFailureSlot = 0;
  static constexpr int64_t kNoFailure = INT32_MAX;

  // Until it ends, `code` writes to `block`.
  EntryState(const LocalProgram& local, const Entry& own);

  int device_of(int lane) const { return lane / micro_batches; }
  // The lane of another device, during the same micro-batch.
  int lane_on(int device, int lane) const { return device * micro_batches + lane % micro_batches; }

  int slot_of(const Node& maker);
  int counter_slot(std::string_view name);
  int entropy_slot() { return named_slot(KeptState::Kind::kEntropy, "entropy"); }
  // As the call finds it. What the runner keeps becomes an argument.
  Item first_state(int slot);
  bool starts_with_value(int slot) const;
  const std::map<int, KeptState>& kept() const { return kept_; }

  int check_number(const Node& node, std::string_view message);
  const std::vector<std::string>& checks() const { return checks_; }
  int gradient_number(std::string_view source);
  // The name for a matrix of devices, which is spelt once.
  std::string alias_of(const std::vector<Shape>& rows);
  std::string alias_definitions() const;

  const LocalProgram& program;
  const Entry& entry;
  const int micro_batches;
  const Lanes lanes;
  Code code;
  Block block;
  Tensor device;
  // What is not translated. Its results are absent.
  absl::flat_hash_set<const Node*> left_out;

 private:
  int named_slot(KeptState::Kind kind, std::string_view name);
  Item variable_argument(const ShardedVariable& sharded);

  Code::Within within_{code, block, lanes};
  Item no_failure_;
  int next_slot_;
  absl::flat_hash_set<int> valued_;
  absl::flat_hash_map<const Node*, int> made_slots_;
  absl::flat_hash_map<std::string, int> named_slots_;
  std::map<int, KeptState> kept_;
  std::vector<std::string> checks_;
  absl::flat_hash_map<std::pair<const Node*, std::string>, int> check_numbers_;
  absl::flat_hash_map<std::string, int> gradients_;
  std::map<std::vector<Shape>, size_t> aliases_;
};

}  // namespace graphshard::hlo
