#pragma once

#include "spmd/partition.h"
#include "spmd/reshard.h"
#include "spmd/seeded_ops.h"
#include "target/kernel_traits.h"

namespace graphshard {

// One of the layouts that a value has been made in.
struct MadeShard {
  Value value;
  const Layout* layout;
};

// What all regions of one partitioning share.
struct Partitioning {
  const ShardedProgram& sharded;
  const Target& target;
  const PartitionOptions& options;
  LocalProgram& local;
  ProgramFacts& facts = sharded.facts;
  const Mesh& mesh = sharded.mesh;
  KernelTraits kernels = KernelTraits(target);
  // For each value, those of its forms that have been made.
  std::vector<absl::InlinedVector<MadeShard, 1>> shards = {};
  std::optional<SeededOps> seeded = {};  // Once one has been met.
  // The dimensions whose sizes were taken to equal other sizes, by tensor.
  absl::flat_hash_map<Value, std::vector<int>> equated_sizes = {};
  // The entry that is being partitioned, if it writes variables.
  const Function* writing_entry = nullptr;

  const SeededOps& seeded_ops() { return seeded ? *seeded : seeded.emplace(facts.program()); }
};

// The values that the regions of one loop or conditional take from outside. They all take the same.
struct Captures {
  std::vector<Function*> regions;
  std::vector<Value> outer = {};
  absl::flat_hash_map<Value, size_t> arg_numbers = {};
};

// The data files of the checkpoint that a region saves.
struct SavedFiles {
  size_t count = 0;
  Value header;  // A constant: what an index with that count begins with.
};

// One region of a program, and the function of the local program that is being made of it.
class LocalRegion {
 public:
  // An entry, or a region of a node of `parent`.
  LocalRegion(Partitioning& partitioning, Function& global, Function& local,
              LocalRegion* parent = nullptr, Captures* captures = nullptr);
  LocalRegion(const LocalRegion&) = delete;
  LocalRegion& operator=(const LocalRegion&) = delete;

  Partitioning& partitioning() const { return partitioning_; }
  Function& global() const { return global_; }
  Function& local() const { return local_; }
  LocalBuilder& builder() { return builder_; }
  bool is_entry() const { return parent_ == nullptr; }

  // Gives the shard that the value's node makes, or another in its place.
  void define(Value value, Value local);
  // Makes the form that the value's users go by, where that is not its node's own.
  void make_given_form(Value value);
  // That of the form which is at hand first.
  const Layout& layout_of(Value value) const;
  Value get_as_is(Value value) { return get(value, &layout_of(value)); }
  // Carries out the reshards that lead to this form, once, and outside the region if the value
  // comes from there. A handler may also ask for a layout that is none of the value's forms.
  Value get(Value value, const Layout* layout);
  Value get_replicated(Value value) { return get(value, LayoutPool::replicated()); }
  // In the layout that the node takes it in.
  Value operand(const Node& node, int input);

  // For a size that a node needs before its result, which has that size, exists.
  void define_size(Dim symbol, Size size);

  // The local node that stands for a global one among the side effects.
  void define_effect(const Node& global, Node* local) { effects_[global.id()] = local; }
  Node* effect_of(const Node& global) const;

  SavedFiles saved_files;
  // By the global node: the kernels whose reserve spaces a gradient may take as they are.
  absl::flat_hash_map<const Node*, Node*> forward_kernels;
  // The checks that a size equals another, or else is 1 if it may be broadcast.
  absl::flat_hash_map<std::tuple<Dim, Dim, bool>, Node*> size_checks;
  // Shards that may have been broadcast along a dimension, by the size and unit that they now have.
  absl::flat_hash_map<std::tuple<Value, int, Dim, Dim>, Value> stretched;

 private:
  absl::InlinedVector<MadeShard, 1>& shards_of(Value value) const;
  Value value_of_symbol(uint32_t symbol);
  Value capture(Value outer);
  Value fill_anew(Value value, const Layout& layout);

  Partitioning& partitioning_;
  Function& global_;
  Function& local_;
  LocalBuilder builder_;
  LocalRegion* parent_;
  Captures* captures_;
  absl::flat_hash_map<uint32_t, Value> symbol_values_;
  std::vector<Node*> effects_;  // By the global nodes' ids.
};

}  // namespace graphshard
