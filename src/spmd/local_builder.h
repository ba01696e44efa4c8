#pragma once

#include "ir/builder.h"
#include "local/program.h"

namespace graphshard {

// An integer of the local program: a number, or an int64 scalar that each device computes.
struct Size {
  Size(int64_t known = 0) : number(known) {}  // NOLINT(google-explicit-constructor)
  explicit Size(Value computed) : value(computed) {}

  bool is_static() const { return !value; }
  bool is(int64_t known) const { return is_static() && number == known; }

  int64_t number = 0;
  Value value;
};

// Adds nodes to one function of a local program: arithmetic on sizes, cuts of shards, collectives.
class LocalBuilder : public Builder {
 public:
  // Gives the run-time value of a symbol.
  using SymbolSource = std::function<Value(uint32_t)>;

  LocalBuilder(Graph& graph, Symbols& symbols, SymbolSource source, LocalProgram& program)
      : Builder(graph), symbols_(symbols), source_(std::move(source)), program_(program) {}

  const Mesh& mesh() const { return program_.mesh; }
  // `local` is a shard of a tensor of these sizes.
  void state_shape(Value local, const Dims& sizes, const Layout& layout);
  // What follows is built for this node of the model.
  void work_for(const Node& node);

  Size add(Size a, Size b);
  Size subtract(Size a, Size b);
  Size multiply(Size a, Size b);
  Size floor_divide(Size a, Size b);
  Size maximum(Size a, Size b);
  Size minimum(Size a, Size b);
  Size select(Value condition, Size if_true, Size if_false);
  Value equal(Size a, Size b) { return op("Equal", {scalar(a), scalar(b)}); }
  Value scalar(Size size, DataType type = DataType::kInt64);
  Value vector(const std::vector<Size>& sizes, DataType type = DataType::kInt64);
  // One element of an integer vector.
  Size element(Value vector, int position);

  Size shard_index(AxisList axes);
  // `values[shard_index(axes)]`.
  Size per_shard(AxisList axes, const std::vector<int64_t>& values);
  Size global_size(Dim size);
  // Where this device's shard of a dimension begins, and how long it is.
  Size begin(Dim size, Split split);
  Size extent(Dim size, Split split);
  // The same length, of a dimension whose size only the run gives.
  Size extent_of(Size size, Split split);
  // Split::bound, at run time. It also serves for a vector of shards.
  Size bound(Size size, Split split, Size shard);
  // The lengths of the shards of `fine` that make up this device's shard of its first axes.
  Value piece_sizes(Dim size, Split fine, int coarse_axes);
  Size local_size(Value tensor, int dimension) { return element(shape_of(tensor), dimension); }
  Value shape_of(Value tensor, DataType type = DataType::kInt64);
  Value flatten(Value tensor) { return op("Reshape", {tensor, integers({-1})}); }
  // Fails the call unless the tensor has those of `sizes` that are numbers.
  Value ensure_shape(Value tensor, const Dims& sizes);

  // A length of -1 means the rest.
  Value slice(Value tensor, int rank, int dimension, Size begin, Size length);
  // Each dimension's `begins` and `lengths`, as above.
  Value slice(Value tensor, const std::vector<Size>& begins, const std::vector<Size>& lengths);
  // With zeros.
  Value pad(Value tensor, int rank, int dimension, Size before, Size after);
  // With dimensions of size 1 after its own, to broadcast over `count` more.
  Value with_trailing(Value tensor, int count);
  Value zeros(Value shape, DataType type);
  Value concat(std::vector<Value> tensors, int dimension);
  Value reduce(std::string_view name, Value tensor, const std::vector<int64_t>& dimensions,
               bool keep_dims);

  // SelectV2, for operands that broadcast to this rank.
  Value select_elements(Value condition, Value if_true, Value if_false, int rank);
  // The same tensor, of which TensorFlow's shape inference knows nothing.
  Value hide_shape(Value tensor);

  // Fails the call unless `holds`. Each %s of the message stands for one of `numbers`.
  Node* require(Value holds, std::string_view message, const std::vector<Size>& numbers = {});
  // The same tensor, once the checks have passed.
  Value checked(Value tensor, std::span<Node* const> checks);

  // `bytes` is about the size of `tensor`.
  Value all_reduce(Value tensor, AxisList axes, Reduction reduction, double bytes);
  Value all_gather(Value tensor, AxisList axes, int dimension, double bytes);
  Value collective(std::string_view name, const std::vector<Value>& inputs, AxisList axes,
                   double bytes, NewAttrs attrs);
  Value once(std::string_view name, const std::vector<Value>& inputs, const NewAttrs& attrs = {});
  Value once(Value made);

 private:
  Size arithmetic(std::string_view name, Size a, Size b) {
    return Size(op(name, {scalar(a), scalar(b)}));
  }

  Symbols& symbols_;
  SymbolSource source_;
  LocalProgram& program_;
  absl::flat_hash_map<uint32_t, Value> indices_;
  absl::flat_hash_map<Dim, Size> sizes_;
  absl::flat_hash_map<std::tuple<Dim, uint32_t, Dim, int, bool>, Size> bounds_;
  absl::flat_hash_map<std::pair<Value, DataType>, Value> casts_;
};

}  // namespace graphshard
