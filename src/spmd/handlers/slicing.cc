// Each shard of the result fetches the elements that it is made of, and the op then runs locally.
#include <array>

#include "ops/slice_geometry.h"
#include "sharding/experts.h"
#include "spmd/handlers.h"

namespace graphshard {
namespace {

// Whether the op does more to a dimension that is split than take it as it is.
bool is_moved(OpPartitioner& n, int tensor, int dimension) {
  return n.rule().factors[n.rule().factor_of(tensor, dimension)].resizes;
}

// `source` says what of the operand a shard of the result needs; what lies outside is left out.
template <typename Source>
Value fetch_for(OpPartitioner& n, int operand, int dimension, std::vector<Range> ranges,
                Source source) {
  const int64_t size = n.sizes(operand)[dimension].scale;
  for (Range& range : ranges) range = source(range).within({0, size});
  return n.fetch(operand, dimension, ranges);
}

// The same, where each shard of the result needs its own range of the operand, moved `by`.
Value fetch_shifted(OpPartitioner& n, int operand, int dimension, int result, int64_t by) {
  return fetch_for(n, operand, dimension, n.ranges(result, dimension),
                   [&](Range out) { return out.shifted(by); });
}

// Returns the positions, in the slice's operands, of the dimensions that are now taken in full.
std::vector<int> fetch_for_steps(OpPartitioner& n, int source,
                                 const std::vector<SliceStep>& steps) {
  std::vector<int> positions;
  int d = -1;
  int result_dimension = -1;
  for (const SliceStep& step : steps) {
    if (step.kind != SliceStep::Kind::kNewAxis) ++d;
    if (step.kind != SliceStep::Kind::kIndex) ++result_dimension;
    if (step.kind != SliceStep::Kind::kRange || n.split(source, d).is_replicated()) continue;
    if (step.position >= 0) positions.push_back(step.position);
    if (!is_moved(n, source, d)) continue;
    const std::vector<Range> outs = n.ranges(n.result_tensor(), result_dimension);
    n.operands[0] = fetch_for(n, 0, d, outs, [&](Range out) {
      const int64_t first = step.first + out.begin * step.stride;
      const int64_t last = step.first + (out.end - 1) * step.stride;
      return out.length() == 0 ? Range() : Range{std::min(first, last), std::max(first, last) + 1};
    });
  }
  return positions;
}

void slice(OpPartitioner& n) {
  std::vector<Size> begins = n.elements(1);
  std::vector<Size> lengths = n.elements(2);
  for (const int d : fetch_for_steps(
           n, 0, slice_steps(n.node(), n.sizes(0), n.facts(1).elements(), n.facts(2).elements()))) {
    if (!begins[d].is(0) && !is_moved(n, 0, d)) {
      n.require(n.builder().equal(begins[d], 0),
                fmt::format("a slice as long as dimension {} begins at %s", d), {begins[d]});
    }
    begins[d] = 0;
    lengths[d] = -1;
  }
  n.set_elements(1, begins);
  n.set_elements(2, lengths);
  n.run_kernel();
}

std::vector<SliceStep> steps_over(OpPartitioner& n, int source) {
  return strided_slice_steps(n.node(), n.sizes(source), n.facts(1).elements(),
                             n.facts(2).elements(), n.facts(3).elements());
}

void change_masks(Node& local, int64_t unbounded, int64_t bounded) {
  for (const char* mask : {"begin_mask", "end_mask"}) {
    local.set_attr(mask, attr::integer((local.attr(mask).integer() | unbounded) & ~bounded));
  }
}

// Where an index lies in each shard; just past its end if it is another's.
Size place_in_shard(OpPartitioner& n, int tensor, int d, int64_t index) {
  std::vector<int64_t> places;
  for (const Range& own : n.ranges(tensor, d)) {
    places.push_back(index >= own.begin && index < own.end ? index - own.begin : own.length());
  }
  return n.builder().per_shard(n.split(tensor, d).axes, places);
}

// Cuts each indexed dimension that is split down to the one element, or to a zero. Where nothing
// reads that zero, any element will do, and the kernel gives a view of it. Returns whether that is
// so.
bool pick_indices(OpPartitioner& n, const std::vector<SliceStep>& steps) {
  LocalBuilder& b = n.builder();
  std::vector<Size> begins;
  bool is_view = false;
  int d = -1;
  for (const SliceStep& step : steps) {
    if (step.kind != SliceStep::Kind::kNewAxis) ++d;
    if (step.kind != SliceStep::Kind::kIndex || n.split(0, d).is_replicated()) continue;
    const Size place = place_in_shard(n, 0, d, step.first);
    if (begins.empty()) begins = n.elements(1);
    is_view = !n.split(0, d).may_be_shorter(n.sizes(0)[d], 1, n.mesh()) &&
              is_needed_only_by_holder(n.region().partitioning().sharded, n.node().output());
    if (is_view) {
      begins[step.position] = b.minimum(place, b.subtract(n.extent(0, d), 1));
      continue;
    }
    const Size length = b.minimum(b.subtract(n.extent(0, d), place), 1);
    const Value picked = b.slice(n.operands[0], n.rank(0), d, place, length);
    n.operands[0] = b.pad(picked, n.rank(0), d, 0, b.subtract(1, length));
    begins[step.position] = 0;
  }
  if (!begins.empty()) n.set_elements(1, begins);
  return is_view;
}

void strided_slice(OpPartitioner& n) {
  const std::vector<SliceStep> steps = steps_over(n, 0);
  int64_t unbounded = 0;
  for (const int position : fetch_for_steps(n, 0, steps)) unbounded |= int64_t{1} << position;
  const bool is_view = pick_indices(n, steps);
  Node* local = n.run_kernel();
  change_masks(*local, unbounded, 0);
  if (Partitioning& all = n.region().partitioning(); is_view && all.options.states_costs)
    all.local.work[local] = {.bytes = 1};
}

// The elements of a slice that lie in one shard of its source, and bounds that take them there.
struct SliceOfShard {
  SliceOfShard(const SliceStep& step, Range own) {
    const int64_t stride = std::abs(step.stride);
    const auto reaching = [&](int64_t distance) {
      return std::min((std::max<int64_t>(distance, 0) + stride - 1) / stride, step.length.scale);
    };
    taken = step.stride > 0
                ? Range{reaching(own.begin - step.first), reaching(own.end - step.first)}
                : Range{reaching(step.first - own.end + 1), reaching(step.first - own.begin + 1)};
    if (taken.length() == 0) return;
    begin = step.first + taken.begin * step.stride - own.begin;
    end = begin + (taken.length() - 1) * step.stride + (step.stride > 0 ? 1 : -1);
    if (end < 0) end -= own.length();  // A negative bound counts from the end.
  }

  Range taken;
  int64_t begin = 0;
  int64_t end = 0;
};

void strided_slice_grad(OpPartitioner& n) {
  constexpr int kGradient = 4;
  LocalBuilder& b = n.builder();
  const int result = n.result_tensor();
  std::vector<Size> shape = n.local_shape(n.rule().shape_operands[0]);
  std::vector<Size> begins = n.elements(1);
  std::vector<Size> ends = n.elements(2);
  std::vector<int> lengthened;
  int64_t unbounded = 0;
  int64_t bounded = 0;
  int d = -1;
  int sliced = -1;
  for (const SliceStep& step : steps_over(n, result)) {
    if (step.kind != SliceStep::Kind::kNewAxis) ++d;
    if (step.kind != SliceStep::Kind::kIndex) ++sliced;
    if (step.kind == SliceStep::Kind::kNewAxis || step.position < 0) continue;
    const AxisList axes = n.split(result, d).axes;
    if (axes.empty()) continue;
    (step.takes_all ? unbounded : bounded) |= int64_t{1} << step.position;
    if (step.kind == SliceStep::Kind::kIndex) {
      begins[step.position] = place_in_shard(n, result, d, step.first);
      shape[d] = b.add(shape[d], 1);
      lengthened.push_back(d);
    } else if (!step.takes_all) {
      std::vector<Range> taken;
      std::array<std::vector<int64_t>, 2> bounds;
      for (const Range& own : n.ranges(result, d)) {
        const SliceOfShard part(step, own);
        taken.push_back(part.taken);
        bounds[0].push_back(part.begin);
        bounds[1].push_back(part.end);
      }
      n.operands[kGradient] = fetch_for(n, kGradient, sliced, taken, std::identity());
      begins[step.position] = b.per_shard(axes, bounds[0]);
      ends[step.position] = b.per_shard(axes, bounds[1]);
    }
  }
  if (!lengthened.empty()) n.set_elements(0, shape);
  if (bounded != 0) n.set_elements(1, begins);
  if (bounded != 0) n.set_elements(2, ends);
  change_masks(*n.run_kernel(), unbounded, bounded);
  for (const int longer : lengthened) {
    n.results[0] = b.slice(n.results[0], n.rank(result), longer, 0, n.extent(result, longer));
  }
}

void pad(OpPartitioner& n) {
  std::vector<Size> amounts = n.elements(1);
  for (const auto& [d, split] : n.layout(0).cuts()) {
    Size& before = amounts[2 * static_cast<size_t>(d)];
    Size& after = amounts[2 * static_cast<size_t>(d) + 1];
    if (before.is(0) && after.is(0)) continue;
    const int64_t offset = before.number;
    std::vector<int64_t> befores;
    std::vector<int64_t> afters;
    for (const Range& out : n.ranges(n.result_tensor(), d)) {
      const Range data = Range{offset, offset + n.sizes(0)[d].scale}.within(out);
      befores.push_back(data.begin - out.begin);
      afters.push_back(out.end - data.end);
    }
    n.operands[0] = fetch_shifted(n, 0, d, n.result_tensor(), -offset);
    before = n.builder().per_shard(split.axes, befores);
    after = n.builder().per_shard(split.axes, afters);
  }
  n.set_elements(1, amounts);
  n.run_kernel();
}

// ReverseV2 has no kernel for quantized types.
Value reversed(LocalBuilder& b, Value tensor, int dimension) {
  const DataType type = tensor.type();
  if (!type_name(type).starts_with('q'))
    return b.op("ReverseV2", {tensor, b.integers({dimension})});
  const DataType plain = byte_size(type) == 1 ? DataType::kInt8 : DataType::kInt32;
  return b.bitcast(reversed(b, b.bitcast(tensor, plain), dimension), type);
}

void mirror_pad(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const int64_t edge = n.node().attr("mode").string() == "REFLECT" ? 1 : 0;
  std::vector<Size> amounts = n.elements(1);
  std::vector<int> lengthened;
  for (const Layout::Cut& cut : n.layout(0).cuts()) {
    const int d = cut.dimension;
    if (!is_moved(n, 0, d)) continue;
    const int64_t before = std::exchange(amounts[2 * static_cast<size_t>(d)], 0).number;
    const int64_t after = std::exchange(amounts[2 * static_cast<size_t>(d) + 1], 0).number;
    const int64_t end = before + n.sizes(0)[d].scale;
    const std::vector<Range> outs = n.ranges(n.result_tensor(), d);
    // Element i of the result's `margin` is element `sum - 1 - i` of the operand.
    const auto mirrored = [&](Range margin, int64_t sum) {
      const Value piece = fetch_for(n, 0, d, outs, [&](Range out) {
        return Range{sum - out.within(margin).end, sum - out.within(margin).begin};
      });
      return reversed(b, piece, d);
    };
    const Value first = mirrored({0, before}, before + edge);
    const Value middle = fetch_shifted(n, 0, d, n.result_tensor(), -before);
    n.operands[0] =
        b.concat({first, middle, mirrored({end, end + after}, 2 * end - before - edge)}, d);
    if (cut.split.may_be_shorter(n.sizes(n.result_tensor())[d], 1, n.mesh())) {
      n.operands[0] = b.pad(n.operands[0], n.rank(0), d, 0, 1);
      lengthened.push_back(d);
    }
  }
  n.set_elements(1, amounts);
  n.run_kernel();
  for (const int d : lengthened) {
    n.results[0] = b.slice(n.results[0], n.rank(0), d, 0, n.extent(n.result_tensor(), d));
  }
}

// A shard of a repeated dimension needs all of the operand's, or most of it.
void tile(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const int result = n.result_tensor();
  std::vector<Size> counts = n.local_shape(n.rule().shape_operands[0]);
  for (const auto& [d, split] : n.layout(0).cuts()) {
    if (!is_moved(n, 0, d)) continue;
    const Size first = n.begin(result, d);
    const Value end = b.scalar(b.add(first, n.extent(result, d)));
    const Value places = b.op("Range", {b.scalar(first), end, b.scalar(1)});
    const Value sources = b.op("FloorMod", {places, b.scalar(n.sizes(0)[d].scale)});
    Value whole = n.unsplit_along(0, d);
    if (!whole) whole = b.all_gather(n.operands[0], split.axes, d, n.bytes(0));
    n.operands[0] = b.op("GatherV2", {whole, sources, b.integer(d)});
    counts[d] = 1;
  }
  n.set_elements(1, counts);
  n.run_kernel();
}

void space_to_batch(OpPartitioner& n) {
  LocalBuilder& b = n.builder();
  const int result = n.result_tensor();
  const int64_t batch = n.sizes(0)[0].scale;
  n.run_kernel();
  std::vector<Value> pieces;
  for (int64_t place = 0; place * batch < n.sizes(result)[0].scale; ++place) {
    const Size length = n.extent(0, 0);
    n.operands[0] = b.slice(n.results[0], n.rank(0), 0, b.multiply(length, place), length);
    pieces.push_back(fetch_shifted(n, 0, 0, result, -place * batch));
  }
  n.results[0] = b.concat(pieces, 0);
}

void batch_to_space(OpPartitioner& n) {
  const int result = n.result_tensor();
  std::vector<Value> pieces;
  for (int64_t first = 0; first < n.sizes(0)[0].scale; first += n.sizes(result)[0].scale) {
    pieces.push_back(fetch_shifted(n, 0, 0, result, first));
  }
  n.operands[0] = n.builder().concat(pieces, 0);
  n.run_kernel();
}

void concat(OpPartitioner& n) {
  const int first = n.node().is("Concat") ? 1 : 0;
  const int count = n.node().num_inputs() - 1;
  const int d = n.dimension_in(first == 1 ? 0 : count, first);
  int64_t offset = 0;
  for (int i = first; i < first + count && n.split(n.result_tensor(), d).parts == 1; ++i) {
    n.operands[i] = fetch_shifted(n, i, d, n.result_tensor(), -offset);
    offset += n.sizes(i)[d].scale;
  }
  n.run_kernel();
}

void split(OpPartitioner& n) {
  const int source = n.node().is("Split") ? 1 : 0;
  const int d = n.dimension_in(source == 1 ? 0 : 2, source);
  if (const int parts = n.split(source, d).parts; parts > 1) {
    if (source == 0) n.set_elements(1, std::vector<Size>(parts, n.extent(n.result_tensor(), d)));
    n.run_kernel();
    return;
  }
  int64_t offset = 0;
  for (int r = 0; r < n.node().num_outputs(); ++r) {
    n.results.push_back(fetch_shifted(n, source, d, n.result_tensor(r), offset));
    offset += n.sizes(n.result_tensor(r))[d].scale;
  }
}

void reverse(OpPartitioner& n) {
  for (const Layout::Cut& cut : n.layout(0).cuts()) {
    const int d = cut.dimension;
    if (!is_moved(n, 0, d)) continue;
    const int64_t size = n.sizes(0)[d].scale;
    n.operands[0] = fetch_for(n, 0, d, n.ranges(0, d), [&](Range out) {
      return Range{size - out.end, size - out.begin};
    });
  }
  if (n.node().is("ReverseV2")) {
    n.run_kernel();
    return;
  }
  // The older kernel refuses an empty shard.
  std::vector<int64_t> reversed;
  for (int d = 0; d < std::ssize(n.facts(1).contents); ++d) {
    if (!n.facts(1).contents[d].is(0)) reversed.push_back(d);
  }
  n.results = {n.builder().op("ReverseV2", {n.operands[0], n.builder().integers(reversed)})};
}

void roll(OpPartitioner& n) {
  std::vector<Size> shifts = n.elements(1);
  for (size_t i = 0; i < shifts.size(); ++i) {
    const int d = n.dimension_in(2, 0, i);
    if (n.split(0, d).is_replicated()) continue;
    const int64_t size = n.sizes(0)[d].scale;
    const int64_t shift = (shifts[i].number % size + size) % size;
    const Value wrapped = fetch_shifted(n, 0, d, 0, size - shift);
    n.operands[0] = n.builder().concat({wrapped, fetch_shifted(n, 0, d, 0, -shift)}, d);
    shifts[i] = 0;
  }
  n.set_elements(1, shifts);
  n.run_kernel();
}

}  // namespace

HandlerTable slicing_handlers() {
  return {{"slice", slice},
          {"strided_slice", strided_slice},
          {"pad", pad},
          {"concat", concat},
          {"split", split},
          {"reverse", reverse},
          {"roll", roll},
          {"strided_slice_grad", strided_slice_grad},
          {"mirror_pad", mirror_pad},
          {"tile", tile},
          {"space_to_batch", space_to_batch},
          {"batch_to_space", batch_to_space}};
}

}  // namespace graphshard
