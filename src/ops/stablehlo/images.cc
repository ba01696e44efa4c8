// Resizing, blocks of pixels, and Fourier transforms.
#include <cmath>

#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {
namespace {

// Where each of the resized pixels comes from along one dimension, in the kernels' float
// arithmetic.
struct Sources {
  Sources(Op& c, int64_t from, int64_t to, bool is_nearest) {
    const bool aligns = c.flag("align_corners");
    const float centre = c.flag("half_pixel_centers") ? 0.5F : 0;
    const float scale = aligns && to > 1 ? static_cast<float>(from - 1) / static_cast<float>(to - 1)
                                         : static_cast<float>(from) / static_cast<float>(to);
    const auto within = [&](float place) {
      return std::max<int64_t>(std::min(static_cast<int64_t>(place), from - 1), 0);
    };
    Shape lows;
    Shape highs;
    std::vector<double> shares;
    for (int64_t i = 0; i < to; ++i) {
      const float scaled = (static_cast<float>(i) + centre) * scale;
      const float place = is_nearest ? scaled : scaled - centre;
      lows.push_back(within(is_nearest && aligns ? std::round(place) : std::floor(place)));
      highs.push_back(within(std::ceil(place)));
      shares.push_back(place - std::floor(place));
    }
    low = c.code.integers(lows);
    high = c.code.integers(highs);
    share = c.code.constant(TensorView(encode_reals(DataType::kFloat, {to}, shares)));
  }

  Tensor low;
  Tensor high;
  Tensor share;
};

Tensor resize(Op& c, bool is_nearest) {
  Tensor x = convert(c[0], c.type());
  for (const int d : {2, 1}) {
    const Sources from(c, x.dim(d), c.integers(1).at(d - 1), is_nearest);
    const Tensor low = take(x, from.low, d);
    x = is_nearest ? low : low + (take(x, from.high, d) - low) * with_trailing(from.share, 4 - d);
  }
  return x;
}

Tensor resize_gradient(Op& c, const Shape& sizes, bool is_nearest) {
  Tensor x = c[0];
  for (const int d : {1, 2}) {
    const Sources from(c, sizes.at(d - 1), x.dim(d), is_nearest);
    const Tensor rows = move_dimension(x, d, 0);
    const Tensor zeros = full(c.code, with_size(rows.shape, 0, sizes[d - 1]), 0, x.type);
    const Tensor share = convert(with_trailing(from.share, 4), x.type);
    x = scatter(zeros, expand(from.low, 1), is_nearest ? rows : rows * (1 - share), "add");
    if (!is_nearest) x = scatter(x, expand(from.high, 1), rows * share, "add");
    x = move_dimension(x, 0, d);
  }
  return convert(x, c.type());
}

Tensor with_blocks(Op& c, bool to_depth) {
  const bool has_channels_first = c.attr("data_format").string() == "NCHW";
  const Tensor x = has_channels_first ? move_dimension(c[0], 1, -1) : c[0];
  const int64_t block = c.attr("block_size").integer();
  const auto [n, h, w, depth] = std::array{x.dim(0), x.dim(1), x.dim(2), x.dim(3)};
  const Tensor apart = reshape(x, to_depth ? Shape{n, h / block, block, w / block, block, depth}
                                           : Shape{n, h, w, block, block, depth / block / block});
  const Tensor y = reshape(transpose(apart, {0, 1, 3, 2, 4, 5}),
                           to_depth ? Shape{n, h / block, w / block, depth * block * block}
                                    : Shape{n, h * block, w * block, depth / block / block});
  return has_channels_first ? move_dimension(y, -1, 1) : y;
}

// Blocks of the leading spatial dimensions, between the image and the batch.
Tensor blocks_and_batch(Op& c, bool to_batch) {
  const Shape blocks = c.size() == 2 ? Shape(2, c.attr("block_size").integer()) : c.integers(1);
  const Shape amounts = c.integers(c.size() - 1);
  const int64_t count = std::ssize(blocks);
  if (product(blocks) < 1 || std::ssize(amounts) != 2 * count || count >= c[0].rank())
    invalid("its blocks do not fit {}", shape_text(c[0].shape));
  Shape before(c[0].rank());
  Shape after = before;
  for (int64_t d = 0; d < count; ++d) {
    before[d + 1] = amounts[2 * d] * (to_batch ? 1 : -1);
    after[d + 1] = amounts[2 * d + 1] * (to_batch ? 1 : -1);
  }
  const Tensor x = to_batch ? pad(c[0], 0, before, after) : c[0];
  const int64_t batch = to_batch ? x.shape[0] : x.shape[0] / product(blocks);
  const Shape rest = part_of(x.shape, count + 1);
  Shape coarse;
  Shape fine;
  Shape in_image = {batch};
  Shape block_places;
  Shape other_places = {0};
  for (int64_t d = 0; d < count; ++d) {
    coarse.push_back(to_batch ? x.shape[d + 1] / blocks[d] : x.shape[d + 1]);
    fine.push_back(coarse[d] * blocks[d]);
    in_image.insert(in_image.end(), {coarse[d], blocks[d]});
    other_places.push_back(2 * d + 1);
    block_places.push_back(2 * d + 2);
  }
  const Shape order = block_places + other_places + span_of(2 * count + 1, count + x.rank());
  if (to_batch)
    return reshape(transpose(reshape(x, in_image + rest), order),
                   Shape{batch * product(blocks)} + coarse + rest);
  const Tensor image =
      broadcast_in(reshape(x, blocks + Shape{batch} + coarse + rest), in_image + rest, order);
  return pad(reshape(image, Shape{batch} + fine + rest), 0, before, after);
}

Tensor adjust_contrast(X x, X factor) {
  const Tensor mean = sum(x, {x.axis(-3), x.axis(-2)}, true) / (x.dim(-3) * x.dim(-2));
  return (x - mean) * convert(factor, x.type) + mean;
}

Tensor fourier(Op& c, std::string_view kind) {
  const int64_t count = c.node.op().ends_with('D') ? c.node.op().end()[-2] - '0' : 1;
  const Shape batch = part_of(c[0].shape, 0, c[0].axis(-count));
  const Shape lengths = c.size() == 2 ? c.integers(1) : part_of(c[0].shape, batch.size());
  if (std::ssize(lengths) != count) invalid("it needs {} length(s)", count);
  const Shape halved =
      with_size(lengths, count - 1, lengths.back() / 2 + (lengths.back() > 0 ? 1 : 0));
  const Shape shape = batch + (kind == "RFFT" ? halved : lengths);
  if (c[0].size() == 0) return full(c.code, shape, 0, c.type());
  const Tensor x = slice(c[0], Shape(c[0].rank()), batch + (kind == "IRFFT" ? halved : lengths));
  const Tensor flat =
      flatten(c.code.add("fft", {x}, c.type(), shape,
                         fmt::format("fft_type = #stablehlo<fft_type {}>, fft_length = {}", kind,
                                     array_text(lengths))));
  // XLA's kernel for CPUs fails if it is given the layout that a later collective wants.
  return reshape(c.code.add("optimization_barrier", {flat}, flat.type, flat.shape), shape);
}

}  // namespace

Translations image_translations() {
  return {
      {"ResizeBilinear", +[](Op& c) { return resize(c, false); }},
      {"ResizeNearestNeighbor", +[](Op& c) { return resize(c, true); }},
      {"ResizeBilinearGrad",
       +[](Op& c) { return resize_gradient(c, part_of(c[1].shape, 1), false); }},
      {"ResizeNearestNeighborGrad", +[](Op& c) { return resize_gradient(c, c.integers(1), true); }},
      {"SpaceToDepth", +[](Op& c) { return with_blocks(c, true); }},
      {"DepthToSpace", +[](Op& c) { return with_blocks(c, false); }},
      {"SpaceToBatch SpaceToBatchND", +[](Op& c) { return blocks_and_batch(c, true); }},
      {"BatchToSpace BatchToSpaceND", +[](Op& c) { return blocks_and_batch(c, false); }},
      {"AdjustContrastv2", adjust_contrast},
      {"FFT FFT2D FFT3D", +[](Op& c) { return fourier(c, "FFT"); }},
      {"IFFT IFFT2D IFFT3D", +[](Op& c) { return fourier(c, "IFFT"); }},
      {"RFFT RFFT2D RFFT3D", +[](Op& c) { return fourier(c, "RFFT"); }},
      {"IRFFT IRFFT2D IRFFT3D", +[](Op& c) { return fourier(c, "IRFFT"); }},
  };
}

}  // namespace graphshard::hlo
