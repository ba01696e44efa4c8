#include "spmd/reshard.h"

#include <set>

#include "local/known_sizes.h"
#include "sharding/reshard_plan.h"

namespace graphshard {
namespace {

Value keep_own_part(LocalBuilder& b, Value tensor, const Dims& sizes, const Layout& from,
                    const Layout& to) {
  std::vector<Size> begins(sizes.size(), 0);
  std::vector<Size> lengths(sizes.size(), -1);
  for (const auto& [d, split] : to.cuts()) {
    if (split == from.at(d)) continue;
    const Size first = b.begin(sizes[d], split);
    begins[d] = b.subtract(first, b.begin(sizes[d], from.at(d)));
    lengths[d] = b.extent(sizes[d], split);
  }
  return b.slice(tensor, begins, lengths);
}

Value move_shards(LocalBuilder& b, Value tensor, const Layout& from, const Layout& to,
                  double bytes) {
  const Mesh& mesh = b.mesh();
  const AxisList axes = AxisList::of_mask(from.split_axes() | to.split_axes());
  std::vector<int64_t> sources;
  for (int place = 0; place < mesh.num_shards(axes); ++place) {
    const int device = mesh.neighbour(0, axes, place);
    int source = device;
    for (const auto& [d, split] : from.cuts()) {
      source = mesh.neighbour(source, split.axes, mesh.shard_of(device, to.at(d).axes));
    }
    sources.push_back(mesh.shard_of(source, axes));
  }
  return b.collective(kPermuteOp, {tensor}, axes, bytes, {{"sources", attr::integers(sources)}});
}

// To or from an interleaved cut, each part is fetched by itself.
Value rebalance(LocalBuilder& b, Value tensor, const Dims& sizes, int d, Split from, Split to,
                double bytes) {
  const auto rank = static_cast<int>(sizes.size());
  const int parts = std::max(from.parts, to.parts);
  const int64_t part = sizes[d].scale / parts;
  const int64_t piece = part / b.mesh().num_shards(from.axes);
  std::vector<Value> fetched;
  for (int64_t p = 0; p < parts; ++p) {
    std::vector<Range> wanted =
        shard_ranges(to.parts > 1 ? part : sizes[d].scale, to.plain(), b.mesh());
    for (Range& range : wanted)
      range = from.parts > 1 ? range.shifted(-p * part).within({0, part}) : range.shifted(p * part);
    fetched.push_back(from.parts > 1
                          ? fetch_ranges(b, b.slice(tensor, rank, d, p * piece, piece), rank, d,
                                         part, from.plain(), wanted, bytes / parts)
                          : fetch_ranges(b, tensor, rank, d, sizes[d].scale, from, wanted, bytes));
  }
  return b.concat(std::move(fetched), d);
}

Value take_step(LocalBuilder& b, Value tensor, const Dims& sizes, const Layout& from,
                const ReshardStep& step, double bytes) {
  using Kind = ReshardStep::Kind;
  const auto piece_sizes = [&](int d) {
    return b.piece_sizes(sizes[d], step.result.at(d), from.at(d).axes.size());
  };
  const int d = step.dimension;
  switch (step.kind) {
    case Kind::kSlice:
      return keep_own_part(b, tensor, sizes, from, step.result);
    case Kind::kAllGather:
      return b.all_gather(tensor, step.axes, d, bytes);
    case Kind::kAllReduce:
      return b.all_reduce(tensor, step.axes, from.reduction(), bytes);
    case Kind::kReduceScatter:
      return b.collective(kReduceScatterOp, {tensor, piece_sizes(d)}, step.axes, bytes,
                          {{"dimension", attr::integer(d)},
                           {"reduction", attr::integer(static_cast<int>(from.reduction()))}});
    case Kind::kAllToAll:
      return b.collective(kAllToAllOp, {tensor, piece_sizes(step.to_dimension)}, step.axes, bytes,
                          {{"dimension", attr::integer(step.to_dimension)},
                           {"joined_dimension", attr::integer(d)}});
    case Kind::kPermute:
      return move_shards(b, tensor, from, step.result, bytes);
    case Kind::kRebalance:
      return rebalance(b, tensor, sizes, d, from.at(d), step.result.at(d), bytes);
    case Kind::kMakePartial:
      break;
  }
  return b.select_elements(b.equal(b.shard_index(step.axes), 0), tensor, b.number(0, tensor.type()),
                           static_cast<int>(sizes.size()));
}

}  // namespace

Value reshard(LocalBuilder& builder, const Shard& shard, const Dims& sizes, const Layout& to,
              double bytes) {
  Shard now = shard;
  for (const ReshardStep& step : plan_reshard(sizes, shard.layout, to, builder.mesh())) {
    const double held =
        bytes / builder.mesh().num_shards(AxisList::of_mask(now.layout.split_axes()));
    const Value made = take_step(builder, now.value, sizes, now.layout, step, held);
    if (made != now.value && is_collective(*made.node) && !made.node->is(kPermuteOp))
      state_known_sizes(*made.node, sizes, now.layout, step.result, builder.mesh());
    now = {made, step.result};
    builder.state_shape(now.value, sizes, now.layout);
  }
  return now.value;
}

Range Range::within(Range other) const {
  const int64_t first = std::clamp(begin, other.begin, other.end);
  return {first, std::clamp(end, first, other.end)};
}

std::vector<Range> shard_ranges(int64_t size, Split split, const Mesh& mesh) {
  std::vector<Range> ranges(mesh.num_shards(split.axes));
  for (int shard = 0; shard < std::ssize(ranges); ++shard) {
    ranges[shard] = {split.bound(size, shard, mesh), split.bound(size, shard + 1, mesh)};
  }
  return ranges;
}

Value fetch_ranges(LocalBuilder& builder, Value tensor, int rank, int dimension, int64_t size,
                   Split split, std::span<const Range> wanted, double bytes) {
  const std::vector<Range> held = shard_ranges(size, split, builder.mesh());
  const int shards = static_cast<int>(held.size());
  // One collective for each distance between a shard and one that it needs.
  std::set<int> distances;
  for (int to = 0; to < shards; ++to) {
    const auto ends_before = [&](const Range& range) { return range.end <= wanted[to].begin; };
    auto from = static_cast<int>(std::ranges::partition_point(held, ends_before) - held.begin());
    for (; from < shards && held[from].begin < wanted[to].end; ++from) {
      if (wanted[to].within(held[from]).length() > 0) distances.insert(from - to);
    }
  }
  if (distances.empty()) distances.insert(0);
  std::vector<Value> pieces;
  for (const int distance : distances) {
    std::vector<int64_t> begins(shards);
    std::vector<int64_t> lengths(shards);
    std::vector<int64_t> sources(shards);
    bool sends_all = true;
    for (int from = 0; from < shards; ++from) {
      const int to = from - distance;
      const Range sent = (to >= 0 && to < shards ? wanted[to] : Range()).within(held[from]);
      begins[from] = sent.begin - held[from].begin;
      lengths[from] = sent.length();
      sends_all &= sent.length() == held[from].length();
      sources[(to + shards) % shards] = from;
    }
    Value piece = tensor;
    if (!sends_all) {
      const Size first = builder.per_shard(split.axes, begins);
      piece = builder.slice(tensor, rank, dimension, first, builder.per_shard(split.axes, lengths));
    }
    const auto longest = static_cast<double>(*std::ranges::max_element(lengths));
    const double share = longest * shards / static_cast<double>(std::max<int64_t>(size, 1));
    if (distance != 0) {
      piece = builder.collective(kPermuteOp, {piece}, split.axes, bytes * share,
                                 {{"sources", attr::integers(sources)}});
    }
    pieces.push_back(piece);
  }
  return builder.concat(std::move(pieces), dimension);
}

}  // namespace graphshard
