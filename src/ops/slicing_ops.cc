// A dimension that these ops cut, pad, join or reorder can be split where its bounds are known
// beforehand: each shard then fetches just the elements that it needs.
#include "ops/families.h"
#include "ops/kernels.h"
#include "ops/slice_geometry.h"

namespace graphshard {
namespace {

Axis moved(OpContext& c, Axis axis, Dim size) {
  if (axis.size.is_static() && size.is_static() && size.scale > 0) return c.resized(axis, size);
  c.keep_whole(axis);
  return OpContext::whole(size);
}

Axes sliced_axes(OpContext& c, const Axes& source, const std::vector<SliceStep>& steps,
                 bool fetches) {
  Axes axes;
  const Axis* axis = source.begin();
  for (const SliceStep& step : steps) {
    if (step.kind == SliceStep::Kind::kNewAxis) {
      axes.push_back(OpContext::whole(1));
      continue;
    }
    if (step.takes_all) {
      c.needs_code(*axis);  // Its bounds may name the whole tensor's size.
      axes.push_back(*axis);
    } else if (step.kind == SliceStep::Kind::kRange) {
      const bool can_fetch = fetches && step.is_static;
      axes.push_back(can_fetch ? moved(c, *axis, step.length) : OpContext::whole(step.length));
      if (!can_fetch) c.keep_whole(*axis);
    } else if (fetches && step.is_static && is_summable(c.node().output().type())) {
      // The shards that lack the index give zeros.
      c.reduce_in_handler(*axis, Reduction::kAdd);
    } else {
      c.keep_whole(*axis);
    }
    ++axis;
  }
  // At such a rank the kernel takes only slices that it need not copy, and a shard's may not be
  // one.
  const auto cuts = [](const SliceStep& step) {
    return step.kind != SliceStep::Kind::kNewAxis && !step.takes_all;
  };
  if (source.size() > kHighestSlicedRank && std::ranges::any_of(steps, cuts)) c.keep_whole(source);
  return axes;
}

std::vector<SliceStep> strided_steps(OpContext& c, const Axes& source) {
  return strided_slice_steps(c.node(), sizes_of(source), c.elements(1), c.elements(2),
                             c.elements(3));
}

void slice(OpContext& c) {
  const Axes source = c.operand(0);
  const auto steps = slice_steps(c.node(), sizes_of(source), c.elements(1), c.elements(2));
  c.result(0, sliced_axes(c, source, steps, true));
  c.use_handler("slice");
}

void strided_slice(OpContext& c) {
  const Axes source = c.operand(0);
  c.result(0, sliced_axes(c, source, strided_steps(c, source), true));
  c.use_handler("strided_slice");
}

void strided_slice_grad(OpContext& c) {
  const Axes source = c.free(c.elements(0));
  c.shape_operand(0, source);
  c.bind(4, sliced_axes(c, source, strided_steps(c, source), true));
  c.result(0, source);
  c.use_handler("strided_slice_grad");
}

// The last operand is written into a slice of the first.
void strided_slice_update(OpContext& c) {
  const bool in_place = c.num_results() == 0;
  const Axes target = in_place ? c.held(0) : c.operand(0);
  c.bind_stretched(4, sliced_axes(c, target, strided_steps(c, target), false));
  c.result(0, target);
  c.use_handler("strided_slice");
}

// XLA moves a window that does not fit. So one as long as its dimension begins at 0, on a shard
// too.
Axes window_in(OpContext& c, const Axes& source, const Dims& sizes) {
  if (sizes.size() != source.size()) throw NoRule{"its window has another rank"};
  Axes window = source;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == source[d].size) continue;
    c.keep_whole(source[d]);
    window[d] = OpContext::whole(sizes[d].scale < 0 ? Dim::unknown() : sizes[d]);
  }
  return window;
}

void dynamic_slice(OpContext& c) {
  const Axes window = window_in(c, c.operand(0), c.elements(2));
  c.shape_operand(2, window);
  c.result(0, window);
}

void dynamic_update_slice(OpContext& c) {
  const Axes target = c.operand(0);
  c.bind(1, window_in(c, target, c.dims(1)));
  c.result(0, target);
}

void pad(OpContext& c) {
  Axes axes = c.operand(0);
  const Facts& paddings = c.facts(1);
  const bool mirrors = c.node().op().starts_with("Mirror");
  const int64_t sign = c.is("MirrorPadGrad") ? -1 : 1;
  for (size_t d = 0; d < axes.size(); ++d) {
    const bool listed = paddings.has_contents && paddings.contents.size() == 2 * axes.size();
    const Dim before = listed ? paddings.contents[2 * d] : Dim::unknown();
    const Dim after = listed ? paddings.contents[2 * d + 1] : Dim::unknown();
    if (before.is(0) && after.is(0)) {
      if (mirrors) c.needs_at_least(axes[d], 1);
      continue;
    }
    const bool known = axes[d].size.is_static() && before.is_static() && after.is_static();
    const Dim size =
        known ? Dim(axes[d].size.scale + sign * (before.scale + after.scale)) : Dim::unknown();
    const int64_t widest = axes[d].size.scale - (c.attr("mode").string() == "REFLECT" ? 1 : 0);
    const bool fetches = known && sign > 0 && std::min(before.scale, after.scale) >= 0 &&
                         (!mirrors || std::max(before.scale, after.scale) <= widest);
    axes[d] = fetches ? moved(c, axes[d], size) : OpContext::whole(size);
  }
  c.result(0, axes);
  c.use_handler(mirrors ? "mirror_pad" : "pad");
}

void concat(OpContext& c) {
  const int first = c.is("Concat") ? 1 : 0;
  const int count = c.num_operands() - 1;
  if (c.rank(first) == 0) throw NoRule{"it joins scalars"};
  const int along = c.axis(c.integer(first == 1 ? 0 : count), c.rank(first));
  Dims sizes = c.dims(first);
  bool all_static = true;
  bool all_equal = true;
  sizes[along] = 0;
  for (int i = first; i < first + count; ++i) {
    c.require_rank(i, c.rank(first), c.rank(first));
    sizes[along] = sum_of(sizes[along], c.dims(i)[along]);
    all_static &= c.dims(i)[along].is_static();
    all_equal &= c.dims(i)[along] == c.dims(first)[along];
  }
  const Axes axes = c.free(sizes);
  if (!all_static) c.keep_whole(axes[along]);
  if (all_equal) c.has_equal_parts(axes[along], count);
  for (int i = first; i < first + count; ++i) {
    Axes piece = axes;
    piece[along] = c.resized(axes[along], c.dims(i)[along]);
    c.bind(i, piece);
  }
  c.result(0, axes);
  c.use_handler("concat");
}

void split_tensor(OpContext& c) {
  const bool is_even = c.is("Split");
  Dims lengths = is_even ? Dims() : c.elements(1);
  const Axes axes = c.operand(is_even ? 1 : 0);
  const int along = c.axis(c.integer(is_even ? 0 : 2), axes.size());
  const Dim total = axes[along].size;
  if (lengths.empty()) lengths.assign(c.num_results(), c.symbols().divide(total, c.num_results()));
  if (std::ssize(lengths) != c.num_results()) fail_at(c.node(), "it needs a size for each piece");
  Dim rest = total;
  for (const Dim length : lengths) {
    if (!length.is(-1)) rest = sum_of(rest, c.symbols().multiply(length, -1));
  }
  // Only the kernel refuses pieces that do not add up.
  if (!rest.is(0) && std::ranges::count(lengths, Dim(-1)) != 1) c.keep_whole(axes[along]);
  if (rest.is(0) && std::ranges::count(lengths, lengths[0]) == c.num_results())
    c.has_equal_parts(axes[along], c.num_results());
  for (int i = 0; i < c.num_results(); ++i) {
    Axes piece = axes;
    piece[along] = moved(c, axes[along], lengths[i].is(-1) ? rest : lengths[i]);
    c.result(i, piece);
  }
  c.use_handler("split");
}

void reverse(OpContext& c) {
  const Axes axes = c.operand(0);
  const std::vector<int64_t> listed = c.integers(1);
  for (size_t i = 0; i < listed.size(); ++i) {
    const bool is_mask = c.is("Reverse");
    if (is_mask && listed[i] == 0) continue;
    const Axis axis = axes[c.axis(is_mask ? static_cast<int64_t>(i) : listed[i], axes.size())];
    moved(c, axis, axis.size);
  }
  c.result(0, axes);
  c.is("Reverse") ? c.always_use_handler("reverse") : c.use_handler("reverse");
}

void roll(OpContext& c) {
  const Axes axes = c.operand(0);
  for (const int64_t index : c.integers(2)) {
    const Axis axis = axes[c.axis(index, axes.size())];
    moved(c, axis, c.facts(1).constant() ? axis.size : Dim::unknown());
  }
  c.result(0, axes);
  c.use_handler("roll");
}

void reverse_sequence(OpContext& c) {
  const Axes axes = c.operand(0);
  c.keep_whole(axes[c.axis(c.attr("seq_dim").integer(), axes.size())]);
  c.bind(1, {axes[c.axis(c.attr("batch_dim").integer(), axes.size())]});
  c.result(0, axes);
}

}  // namespace

OpFamily slicing_ops() {
  constexpr std::string_view kFetches = "all dimensions; a changed one needs known bounds";
  constexpr std::string_view kUnchanged = "the dimensions that it leaves as they are";
  return {"Slicing, padding and joining",
          {
              {"Slice", slice, kFetches, Fails::kIfSizesAreWrong, Work::kGathers},
              {"StridedSlice", strided_slice, kFetches, Fails::kIfSizesAreWrong, Work::kGathers},
              {"StridedSliceGrad", strided_slice_grad, kFetches},
              {"TensorStridedSliceUpdate", strided_slice_update, kUnchanged},
              {"ResourceStridedSliceAssign", strided_slice_update, kUnchanged,
               Effect::kWritesVariables, Work::kUpdatesRows},
              {"XlaDynamicSlice", dynamic_slice, kUnchanged, Work::kGathers},
              {"XlaDynamicUpdateSlice", dynamic_update_slice, kUnchanged, kInPlace},
              {"MirrorPad PadV2", pad, kFetches},
              {"Pad", pad, kFetches, Fails::kIfSizesAreWrong},
              {"MirrorPadGrad", pad, kUnchanged},
              {"Concat", concat, kFetches},
              {"ConcatV2", concat, kFetches, Fails::kIfSizesAreWrong},
              {"Split", split_tensor, kFetches, Fails::kIfSizesAreWrong},
              {"SplitV", split_tensor, kFetches, Fails::kIfSizesAreWrong},
              {"Reverse ReverseV2", reverse, kFetches},
              {"Roll", roll, kFetches},
              {"ReverseSequence", reverse_sequence, "all but the sequence"},
          }};
}

}  // namespace graphshard
