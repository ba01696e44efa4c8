// Each shard of the result fetches the elements that it is made of, and the op then runs locally.
#include "ops/slice_geometry.h"
#include "spmd/lowerings.h"

namespace graphshard {
namespace {

std::vector<Range> ranges_of(NodeLowering& n, int tensor, int dimension) {
  return shard_ranges(n.sizes(tensor)[dimension].scale, n.split(tensor, dimension), n.mesh());
}

// `source` says what of the operand a shard of the result needs; what lies outside is left out.
template <typename Source>
Value fetch_for(NodeLowering& n, int operand, int dimension, std::vector<Range> ranges,
                Source source) {
  const int64_t size = n.sizes(operand)[dimension].scale;
  for (Range& range : ranges) range = source(range).within({0, size});
  return fetch_ranges(n.builder(), n.operands[operand], n.rank(operand), dimension, size,
                      n.split(operand, dimension), ranges, n.bytes(operand));
}

Dims known_elements(NodeLowering& n, int operand) {
  const Facts& facts = n.facts(operand);
  if (facts.has_contents) return {facts.contents.begin(), facts.contents.end()};
  return Dims(facts.dims[0].scale, Dim::unknown());
}

// Returns the positions, in the slice's operands, of the dimensions that are now to be taken whole.
std::vector<int> fetch_for_steps(NodeLowering& n, int source, const std::vector<SliceStep>& steps) {
  std::vector<int> positions;
  int d = -1;
  int result_dimension = -1;
  for (const SliceStep& step : steps) {
    if (step.kind != SliceStep::Kind::kNewAxis) ++d;
    if (step.kind != SliceStep::Kind::kIndex) ++result_dimension;
    if (step.kind != SliceStep::Kind::kRange || n.split(source, d).is_whole()) continue;
    if (step.position >= 0) positions.push_back(step.position);
    if (!n.rule().factors[n.rule().factor_of(source, d)].resizes) continue;
    n.operands
        [0] = fetch_for(n, 0, d, ranges_of(n, n.result_tensor(), result_dimension), [&](Range out) {
      const int64_t first = step.first + out.begin * step.stride;
      const int64_t last = step.first + (out.end - 1) * step.stride;
      return out.length() == 0 ? Range() : Range{std::min(first, last), std::max(first, last) + 1};
    });
  }
  return positions;
}

void slice(NodeLowering& n) {
  std::vector<Size> begins = n.elements(1);
  std::vector<Size> lengths = n.elements(2);
  for (const int d : fetch_for_steps(
           n, 0, slice_steps(n.node(), n.sizes(0), known_elements(n, 1), known_elements(n, 2)))) {
    begins[d] = 0;
    lengths[d] = -1;
  }
  n.set_elements(1, begins);
  n.set_elements(2, lengths);
  n.run_kernel();
}

void strided_slice(NodeLowering& n) {
  const int source = n.node().is("StridedSliceGrad") ? n.result_tensor() : 0;
  const std::vector<SliceStep> steps = strided_slice_steps(
      n.node(), n.sizes(source), known_elements(n, 1), known_elements(n, 2), known_elements(n, 3));
  int64_t unbounded = 0;
  for (const int position : fetch_for_steps(n, source, steps)) unbounded |= int64_t{1} << position;
  Node* local = n.run_kernel();
  for (const char* mask : {"begin_mask", "end_mask"}) {
    local->set_attr(mask, attr::integer(local->attr(mask).integer() | unbounded));
  }
}

void pad(NodeLowering& n) {
  std::vector<Size> amounts = n.elements(1);
  for (const auto& [d, split] : n.layout(0).cuts()) {
    Size& before = amounts[2 * static_cast<size_t>(d)];
    Size& after = amounts[2 * static_cast<size_t>(d) + 1];
    if (before.is(0) && after.is(0)) continue;
    const int64_t offset = before.number;
    const std::vector<Range> outs = ranges_of(n, n.result_tensor(), d);
    std::vector<int64_t> befores;
    std::vector<int64_t> afters;
    for (const Range& out : outs) {
      const Range data = Range{offset, offset + n.sizes(0)[d].scale}.within(out);
      befores.push_back(data.begin - out.begin);
      afters.push_back(out.end - data.end);
    }
    n.operands[0] = fetch_for(n, 0, d, outs, [&](Range out) { return out.shifted(-offset); });
    before = n.builder().per_shard(split.axes, befores);
    after = n.builder().per_shard(split.axes, afters);
  }
  n.set_elements(1, amounts);
  n.run_kernel();
}

void concat(NodeLowering& n) {
  const int first = n.node().is("Concat") ? 1 : 0;
  const int count = n.node().num_inputs() - 1;
  const int d = n.dimension_in(first == 1 ? 0 : count, first);
  int64_t offset = 0;
  for (int i = first; i < first + count; ++i) {
    n.operands[i] = fetch_for(n, i, d, ranges_of(n, n.result_tensor(), d),
                              [&](Range out) { return out.shifted(-offset); });
    offset += n.sizes(i)[d].scale;
  }
  n.run_kernel();
}

void split(NodeLowering& n) {
  const int source = n.node().is("Split") ? 1 : 0;
  const int d = n.dimension_in(source == 1 ? 0 : 2, source);
  int64_t offset = 0;
  for (int r = 0; r < n.node().num_outputs(); ++r) {
    n.results.push_back(fetch_for(n, source, d, ranges_of(n, n.result_tensor(r), d),
                                  [&](Range out) { return out.shifted(offset); }));
    offset += n.sizes(n.result_tensor(r))[d].scale;
  }
}

void reverse(NodeLowering& n) {
  for (const Layout::Cut& cut : n.layout(0).cuts()) {
    const int d = cut.dimension;
    if (!n.rule().factors[n.rule().factor_of(0, d)].resizes) continue;
    const int64_t size = n.sizes(0)[d].scale;
    n.operands[0] = fetch_for(n, 0, d, ranges_of(n, 0, d), [&](Range out) {
      return Range{size - out.end, size - out.begin};
    });
  }
  n.run_kernel();
}

void roll(NodeLowering& n) {
  std::vector<Size> shifts = n.elements(1);
  for (size_t i = 0; i < shifts.size(); ++i) {
    const int64_t axis = n.facts(2).contents[i].scale;
    const auto d = static_cast<int>(axis < 0 ? axis + n.rank(0) : axis);
    if (n.split(0, d).is_whole()) continue;
    const int64_t size = n.sizes(0)[d].scale;
    const int64_t shift = (shifts[i].number % size + size) % size;
    const auto from = [&](int64_t by) {
      return fetch_for(n, 0, d, ranges_of(n, 0, d), [&](Range out) { return out.shifted(by); });
    };
    const Value wrapped = from(size - shift);
    n.operands[0] = n.builder().concat({wrapped, from(-shift)}, d);
    shifts[i] = 0;
  }
  n.set_elements(1, shifts);
  n.run_kernel();
}

}  // namespace

LoweringTable slicing_lowerings() {
  return {{"slice", slice}, {"strided_slice", strided_slice},
          {"pad", pad},     {"concat", concat},
          {"split", split}, {"reverse", reverse},
          {"roll", roll}};
}

}  // namespace graphshard
