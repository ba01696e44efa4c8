// The model's own saver is partitioned like the rest of it, so its checkpoints keep their keys.
// Each device writes just its slices, and each process reads just those of its devices.
#pragma once

#include "spmd/op_partitioner.h"

namespace graphshard {

// One tensor of a checkpoint op: its key, and which slice of that key it is ("" for all of it).
struct Listed {
  int index;
  std::string_view key;
  std::string_view slice;
};

std::vector<Listed> listed_tensors(const Node& node, size_t count);

// TensorFlow cannot slice tensors of some types in a checkpoint, nor name an empty slice.
bool can_be_sliced(OpPartitioner& n, int tensor, DataType type, const Layout& layout);

// One tensor of a checkpoint op of the local program.
struct SlicedTensor {
  int tensor;
  Listed listed;
  Layout layout;  // As it is sliced in the file.
};

// Tensors are held in full only this much at a time, so no host needs room for the model.
inline constexpr double kBatchBytes = 128 << 20;

using SliceList = std::vector<SlicedTensor>;

// Each device spells its own slices at run time, so nothing here grows with the mesh. Layers
// repeat, so there are few kinds of slice to spell.
class SliceNames {
 public:
  // The part of a split dimension that this device reads or writes.
  struct Span {
    Size begin;
    Size length;
  };
  using SpanOf = std::function<Span(Dim size, Split split)>;

  // By default, of the device's own shards.
  explicit SliceNames(OpPartitioner& n, SpanOf span_of = nullptr);

  // Equal for tensors that have one shape and are sliced alike.
  size_t kind_of(const SlicedTensor& item);
  // The op's first three.
  std::vector<Value> operands(Value prefix, std::span<const SlicedTensor> items);

 private:
  struct Kind {
    std::string text;  // With "%s" for each of `numbers`.
    std::vector<Value> numbers = {};
    Value spelt = {};
  };
  using Key = std::pair<std::string_view, absl::InlinedVector<int64_t, 12>>;

  Kind describe(const SlicedTensor& item) const;
  Value spelt(Kind& kind) const;

  OpPartitioner& n_;
  SpanOf span_of_;
  absl::flat_hash_map<Key, size_t> kind_numbers_;
  std::vector<Kind> kinds_;
};

// Runs what `work` builds on the devices where `turn` is 0. It returns its last node, whose results
// have these types; on the other devices they are zeros.
Node* run_on_some_devices(LocalBuilder& b, Size turn, const std::vector<Value>& operands,
                          std::vector<DataType> types,
                          const std::function<Node*(Builder&, const std::vector<Value>&)>& work);

// The stage that the plan gives the variable of a handle; kOpen if it is no such handle.
int stage_of_variable(const OpPartitioner& n, Value handle);

}  // namespace graphshard
