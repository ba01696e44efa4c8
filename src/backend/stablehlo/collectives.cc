#include "backend/stablehlo/collectives.h"

#include "local/devices.h"
#include "stablehlo/folding.h"
#include "stablehlo/uneven.h"

namespace graphshard::hlo {
namespace {

constexpr std::string_view kChannel =
    "channel_handle = #stablehlo.channel_handle<handle = 1, type = 0>";

std::string_view combining_op(Reduction reduction, DataType type) {
  constexpr std::array<std::string_view, 7> kOps = {"",        "add", "multiply", "minimum",
                                                    "maximum", "and", "or"};
  return type == DataType::kBool && reduction == Reduction::kAdd
             ? "or"
             : kOps.at(static_cast<size_t>(reduction));
}

// The devices that exchange with one another, in their order.
class Groups {
 public:
  Groups(EntryState& entry, AxisList axes)
      : Groups(entry, axes, {span_of(0, entry.program.mesh.num_shards(axes))}) {}
  // Each group lists equally many places along the axes.
  Groups(EntryState& entry, AxisList axes, std::vector<Shape> groups)
      : entry_(entry),
        mesh_(entry.program.mesh),
        axes_(axes),
        groups_(std::move(groups)),
        size_(static_cast<int>(groups_.at(0).size())),
        members_(mesh_.num_shards(axes)) {
    for (size_t group = 0; group < groups_.size(); ++group) {
      for (int place = 0; place < size_; ++place)
        members_.at(groups_[group].at(place)) = {group, place};
    }
  }

  Tensor reduced(X x, std::string_view op) {
    Tensor total = write("all_reduce", bare(x), x.shape, "use_global_device_ids", op);
    total.unpadded = x.unpadded;
    // Sizes may be summed, or their largest sought.
    if (x.known && !x.unpadded && !is_floating(x.type)) {
      total.known = ByLane<Literal>::of(entry_.code.lanes(), [&](int lane) {
        Literal all = x.known.at(peer(lane, 0));
        for (int place = 1; place < size_; ++place) {
          for (size_t i = 0; i < all.size(); ++i)
            all[i] = fold_binary(op, x.type, all[i], x.known.at(peer(lane, place)).at(i));
        }
        return all;
      });
    }
    return total;
  }

  Tensor gathered(X x, int dimension) {
    const Tensor pieces =
        write("all_gather", bare(x), with_size(x.shape, dimension, x.shape[dimension] * size_),
              fmt::format("all_gather_dim = {} : i64, use_global_device_ids", dimension));
    Tensor whole = joined_pieces(pieces, dimension, size_, [&](int lane, int64_t place) {
      return x.shape_at(peer(lane, place));
    });
    if (dimension == 0)
      whole.known =
          joined_literals(x, size_, [&](int lane, int64_t place) { return peer(lane, place); });
    return whole;
  }

  Tensor scattered(X x, X lengths, int dimension, std::string_view op) {
    const Tensor pieces = padded_pieces(x, dimension, lengths);
    const Tensor own = write(
        "reduce_scatter", pieces, with_size(x.shape, dimension, pieces.shape[dimension] / size_),
        fmt::format("scatter_dimension = {} : i64, use_global_device_ids", dimension), op);
    return padded_for(own, ByLane<Shape>::of(entry_.code.lanes(), [&](int lane) {
                        return with_size(x.shape_at(lane), dimension,
                                         length_for(lane, lane, lengths));
                      }));
  }

  Tensor exchanged(X x, X lengths, int cut, int joined) {
    const Tensor pieces = padded_pieces(x, cut, lengths);
    Shape shape = pieces.shape;
    shape[cut] /= size_;
    shape[joined] *= size_;
    const Tensor arrived =
        write("all_to_all", pieces, shape,
              fmt::format(
                  "split_dimension = {} : i64, concat_dimension = {} : i64, split_count = {} : i64",
                  cut, joined, size_));
    return joined_pieces(arrived, joined, size_, [&](int lane, int64_t place) {
      return with_size(x.shape_at(peer(lane, place)), cut,
                       length_for(lane, peer(lane, place), lengths));
    });
  }

  // XLA sends a tensor to one device at a time, so a source with several takers needs as many
  // rounds.
  Tensor permuted(X x, const Shape& sources) {
    Shape sent(size_);
    const Shape rounds = mapped(sources, [&](int64_t source) { return sent.at(source)++; });
    Tensor arrived = bare(x);
    for (int64_t round = 0; round < *std::ranges::max_element(sent) && x.size() > 0; ++round) {
      std::vector<Shape> pairs;
      for (int device = 0; device < mesh_.num_devices(); ++device) {
        const int place = mesh_.shard_of(device, axes_);
        if (rounds[place] == round)
          pairs.push_back({mesh_.neighbour(device, axes_, sources[place]), device});
      }
      const Tensor part = entry_.code.add(
          "collective_permute", {bare(x)}, x.type, x.shape,
          fmt::format("source_target_pairs = {}, {}", entry_.alias_of(pairs), kChannel));
      const Tensor own_round =
          by_lane(entry_.code, {}, [&](int lane) { return Shape{rounds[place_of(lane)]}; });
      arrived = round == 0 ? part : select(equal(own_round, round), part, arrived);
    }
    return padded_for(arrived, ByLane<Shape>::of(entry_.code.lanes(), [&](int lane) {
                        return x.shape_at(peer(lane, sources[place_of(lane)]));
                      }));
  }

 private:
  struct Member {
    size_t group;
    int place;
  };

  Member member(int lane) const { return members_[mesh_.shard_of(entry_.device_of(lane), axes_)]; }
  int place_of(int lane) const { return member(lane).place; }
  int peer(int lane, int64_t place) const {
    const auto shard = static_cast<int>(groups_[member(lane).group].at(place));
    return entry_.lane_on(mesh_.neighbour(entry_.device_of(lane), axes_, shard), lane);
  }
  int64_t length_for(int taker, int giver, X lengths) const {
    return lengths.known.at(giver).at(place_of(taker)).value_or(0);
  }

  Tensor write(std::string_view name, X x, const Shape& shape, std::string_view attrs,
               std::string_view op = {}) {
    Code& code = entry_.code;
    if (size_ == 1) return x;
    if (x.size() == 0) return full(code, shape, 0, x.type);
    std::vector<Shape> groups;
    for (int first = 0; first < mesh_.num_devices(); ++first) {
      if (mesh_.shard_of(first, axes_) != 0) continue;
      for (const Shape& group : groups_) {
        groups.push_back(mapped(
            group, [&](int shard) -> int64_t { return mesh_.neighbour(first, axes_, shard); }));
      }
    }
    return code.add(
        name, {x}, x.type, shape,
        fmt::format("replica_groups = {}, {}, {}", entry_.alias_of(groups), kChannel, attrs),
        op.empty() ? std::vector<Region>() : std::vector{combiner(code, op, x.type)});
  }

  EntryState& entry_;
  const Mesh& mesh_;
  AxisList axes_;
  std::vector<Shape> groups_;
  int size_;
  std::vector<Member> members_;  // By place along the axes.
};

// A TPU's replicas may give what the partitioner never does.
void check_replicas_operands(const Node& node, const Tensors& operands) {
  X x = operands[0];
  if (x.unpadded) unsupported("the replicas give it tensors of different shapes");
  if (operands.size() == 1) return;
  const int64_t size = x.dim(x.axis(node.attr("dimension").integer()));
  if (size % operands[1].size() != 0)
    invalid("{} replicas cannot share a dimension of size {} evenly", operands[1].size(), size);
}

}  // namespace

Tensor write_collective(EntryState& entry, const Node& node, const Tensors& operands) {
  if (node.is(kSendRecvOp)) unsupported("only some devices take part in it");
  if (node.has_attr(kGroupsAttr)) check_replicas_operands(node, operands);
  Groups groups(entry, axes_of(node),
                mapped(groups_of(node, entry.program.mesh), [](const std::vector<int>& group) {
                  return Shape(group.begin(), group.end());
                }));
  X x = operands[0];
  const auto dimension = [&](std::string_view key) { return x.axis(node.attr(key).integer()); };
  const std::string_view op = combining_op(reduction_of(node), x.type);
  if (node.is(kAllReduceOp)) return groups.reduced(x, op);
  if (node.is(kAllGatherOp)) return groups.gathered(x, dimension("dimension"));
  if (node.is(kReduceScatterOp))
    return groups.scattered(x, operands[1], dimension("dimension"), op);
  if (node.is(kPermuteOp)) return groups.permuted(x, node.attr("sources").integers());
  return groups.exchanged(x, operands[1], dimension("dimension"), dimension("joined_dimension"));
}

Tensor all_gather(EntryState& entry, X x, AxisList axes, int dimension) {
  return Groups(entry, axes).gathered(x, dimension);
}

Tensor least_of_all(EntryState& entry, X number) {
  if (number.known.is_uniform()) return number;
  return Groups(entry, entry.program.mesh.splitting_axes()).reduced(number, "minimum");
}

Tensor shard_index(EntryState& entry, AxisList axes) {
  const std::vector<Mesh::Axis>& all = entry.program.mesh.axes();
  Tensor index = entry.code.integer(0);
  for (const int64_t axis : axes.to_vector()) {
    const int64_t stride = product(part_of(
        mapped(all, [](const Mesh::Axis& each) -> int64_t { return each.size; }), axis + 1));
    index = index * all.at(axis).size + entry.device / stride % all[axis].size;
  }
  return index;
}

}  // namespace graphshard::hlo
