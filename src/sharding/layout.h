#pragma once

#include "ops/rule.h"
#include "sharding/mesh.h"

namespace graphshard {

// How one dimension is cut. Of n units, shard i of k begins at unit ceil(n * i / k). So sizes
// differ by at most one unit, the first shard is empty only if all are, and a finer cut (`a+b`)
// keeps the bounds of a coarser one (`a`).
struct Split {
  AxisList axes = {};
  // Elements that stay together: the rows of a batch that was reshaped into one dimension.
  Dim unit = 1;
  // If more than 1, the cut is *interleaved*: the dimension has so many equal parts, such as the
  // queries, keys and values of a fused kernel, and a shard has an equal piece of each.
  int parts = 1;
  // If not negative, the dimension is *owned*: along the first axis, all of it lies at this place,
  // as an expert's tokens do. Only a size that the run gives can be.
  int owner = -1;

  bool is_replicated() const { return axes.empty(); }
  bool is_owned() const { return owner >= 0; }
  // Neither interleaved nor owned.
  Split plain() const { return {axes, unit}; }
  bool operator==(const Split&) const = default;
  // The same cut of a dimension of `size`, in its one canonical spelling.
  Split normalized(Dim size, const Mesh& mesh) const;
  // Whether some shard of a dimension of `size` may be shorter than `least`.
  bool may_be_shorter(Dim size, int64_t least, const Mesh& mesh) const;
  // Where a shard begins; `shard` may be the number of shards. Size and unit must be known.
  int64_t bound(int64_t size, int shard, const Mesh& mesh) const;
};

// How a tensor is laid out on the mesh. It is replicated along every axis that it does not name.
class Layout {
 public:
  struct Cut {
    int dimension;
    Split split;
    bool operator==(const Cut&) const = default;
  };

  // "_,model" or "data+model"; `rank` gets the number of dimensions that the text names.
  static Layout parse(std::string_view text, const Mesh& mesh, int* rank = nullptr);

  Split at(int dimension) const;
  void set(int dimension, Split split);
  // By dimension.
  const absl::InlinedVector<Cut, 2>& cuts() const { return cuts_; }

  // Each device along these axes holds a term; the tensor is their reduction.
  uint32_t partial_axes() const { return partial_axes_; }
  Reduction reduction() const { return reduction_; }
  void set_partial(uint32_t axes, Reduction reduction);
  Layout without_partial() const;
  // With each cut `plain`.
  Layout plain() const;

  uint32_t split_axes() const;
  bool is_partial() const { return partial_axes_ != 0; }
  bool is_replicated() const { return cuts_.empty() && !is_partial(); }
  Layout normalized(const Dims& sizes, const Mesh& mesh) const;
  // Raises an Error unless it is a layout of a tensor of this rank.
  void verify(int rank, const Mesh& mesh) const;

  std::string to_string(const Mesh& mesh) const;
  bool operator==(const Layout&) const = default;

 private:
  absl::InlinedVector<Cut, 2> cuts_;
  uint32_t partial_axes_ = 0;
  Reduction reduction_ = Reduction::kNone;
};

// The part of a tensor of known shape that one device holds, if no cut is interleaved.
struct ShardBox {
  std::vector<int64_t> begin;
  std::vector<int64_t> size;
};

ShardBox shard_box(const std::vector<int64_t>& shape, const Layout& layout, const Mesh& mesh,
                   int device);

// The largest shard's share of a dimension of `size` elements, which is cut in whole units.
double largest_share(double size, double unit, int shards);

}  // namespace graphshard
