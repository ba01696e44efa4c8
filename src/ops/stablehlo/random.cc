// TensorFlow's numbers, bit for bit. XLA's own generators give others, and differ between devices.
#include <cmath>
#include <numbers>

#include "ops/stablehlo/translation.h"
#include "ops/traits.h"

namespace graphshard::hlo {
namespace {

constexpr DataType kWord = DataType::kUint32;
constexpr DataType kLong = DataType::kUint64;
// What the kernels set aside for each element, in blocks.
constexpr int64_t kBlocksReserved = 256;

Tensor high_word(X x) { return convert(binary("shift_right_logical", x, 32), kWord); }
Tensor joined_words(X low, X high) {
  return convert(low, kLong) | binary("shift_left", convert(high, kLong), 32);
}

// A key, and a counter of 128 bits.
struct Philox {
  Tensor key;
  Tensor low;
  Tensor high;

  Philox moved_by(X blocks) const {
    return {key, low + blocks, high + convert(low + blocks < low, kLong)};
  }

  // Four words for each counter, along a new last dimension.
  Tensor block() const {
    std::array<Tensor, 4> words = {convert(low, kWord), high_word(low), convert(high, kWord),
                                   high_word(high)};
    std::array<Tensor, 2> keys = {convert(key, kWord), high_word(key)};
    for (int round = 0; round < 10; ++round) {
      const Tensor first = convert(words[0], kLong) * 0xD2511F53;
      const Tensor second = convert(words[2], kLong) * 0xCD9E8D57;
      words = {high_word(second) ^ words[1] ^ keys[0], convert(second, kWord),
               high_word(first) ^ words[3] ^ keys[1], convert(first, kWord)};
      keys = {keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85};
    }
    return stack({words.begin(), words.end()}, low.rank());
  }

  // Enough for so many numbers of `width` words, in a row for each.
  Tensor words(int64_t count, int64_t width) const {
    const int64_t blocks = (count * width + 3) / 4;
    return reshape(moved_by(iota(*key.code, {blocks}, 0, kLong)).block(),
                   {blocks * 4 / width, width});
  }
};

Philox scrambled(X seed) {
  if (seed.shape != Shape{2}) invalid("a seed must be two numbers");
  const Tensor wide = convert(convert(seed, DataType::kInt64), kLong);
  const Tensor mixed =
      Philox{seed.code->integer(0x02461E293EC8F720, kLong), element(wide, 0), element(wide, 1)}
          .block();
  return {joined_words(element(mixed, 0), element(mixed, 1)), seed.code->integer(0, kLong),
          joined_words(element(mixed, 2), element(mixed, 3))};
}

void require_philox(Op& c, X algorithm) {
  c.require(equal(algorithm, 1) | equal(algorithm, 3), "only the algorithm Philox is implemented");
}

// A seeded op moves on as its kernel does. Another has a key of its own, and each device a part of
// the counter; one that is drawn once for all devices does not ask which it is on.
Philox stream_of(Op& c, int64_t count) {
  if (c.place_of("seed") == 1) return scrambled(c[1]);
  if (c.place_of("key") == 1) {
    require_philox(c, c[3]);
    return {element(c[1], 0), element(c[2], 0), element(c[2], 1)};
  }
  const int slot = c.counter_slot(c.node.name());
  const Tensor used = c.state(slot).tensor;
  const bool is_own = !is_seeded(c.node);
  c.set_state(slot, used + c.code.integer(is_own ? 1 : count * kBlocksReserved, used.type));
  const auto seed = [&](std::string_view key) {
    return c.code.integer(c.attr(key).integer(), kLong);
  };
  if (!is_own) return {seed("seed"), convert(used, kLong), seed("seed2")};
  const Tensor place = c.node.has_attr("_once") ? c.code.integer(0) : c.code.lane;
  return {
      c.entropy() ^
          c.code.integer(static_cast<int64_t>(std::hash<std::string_view>()(c.node.name())), kLong),
      binary("shift_left", convert(place, kLong), 44), convert(used, kLong)};
}

int64_t words_for(DataType type) { return byte_size(type) == 8 ? 2 : 1; }

Tensor column(X x, int64_t place) {
  return reshape(slice_along(x, -1, place, 1), part_of(x.shape, 0, x.rank() - 1));
}

// Random bits become the mantissa of a number from 1 to 2.
Tensor uniform_from(X words, DataType type) {
  const bool is_long = type == DataType::kDouble;
  const Tensor bits =
      is_long ? joined_words(column(words, 1), column(words, 0))
              : convert(column(words, 0), byte_size(type) == 2 ? DataType::kUint16 : kWord);
  const int digits = is_long                    ? 52
                     : type == DataType::kFloat ? 23
                     : type == DataType::kHalf  ? 10
                                                : 7;
  const Tensor one = bitcast(words.code->number(1, type), bits.type);
  return bitcast((bits & (std::ldexp(1, digits) - 1)) | one, type) - 1;
}

// Box and Muller's method, on each two rows.
Tensor normal_from(X words, DataType type) {
  const Tensor uniform = uniform_from(words, type == DataType::kDouble ? type : DataType::kFloat);
  const Tensor pairs = reshape(uniform, {uniform.size() / 2, 2});
  const Tensor radius = sqrt(-2 * log(maximum(column(pairs, 0), 1e-7)));
  const Tensor angle =
      convert(convert(column(pairs, 1), DataType::kDouble) * (2 * std::numbers::pi), uniform.type);
  return flatten(stack({unary("sine", angle) * radius, unary("cosine", angle) * radius}, 1));
}

// Each block's worth of numbers takes the first that are near enough, from a stream of its own. Of
// 20, too few are once in 10^19 times.
Tensor truncated_normal(const Philox& stream, int64_t count, DataType type) {
  constexpr int64_t kTries = 20;
  Code& code = *stream.key.code;
  const int64_t width = words_for(type);
  const int64_t group = 4 / width;
  const Shape blocks = {(count + group - 1) / group, kTries / group};
  const int64_t stride = group * kBlocksReserved / 4;
  const Tensor places = iota(code, blocks, 0, kLong) * stride + iota(code, blocks, 1, kLong);
  const Tensor words = reshape(stream.moved_by(places).block(), {blocks[0] * kTries, width});
  const Tensor tries = reshape(normal_from(words, type), {blocks[0], 1, kTries});
  const Tensor is_near = abs(tries) < 2;
  const Tensor is_next =
      equal(running("add", convert(is_near, DataType::kInt32), 2), iota(code, {group, 1}, 0) + 1);
  return flatten(sum(select(is_near & is_next, tries, 0), {2}));
}

Tensor integers_from(Op& c, X words) {
  Tensor bits =
      words.dim(1) == 2 ? joined_words(column(words, 0), column(words, 1)) : column(words, 0);
  if (c.place_of("minval") < 0) return bits;
  const Tensor least = c[c.place_of("minval")];
  const Tensor end = c[c.place_of("maxval")];
  if (bits.size() > 0) c.require(least < end, "minval must be less than maxval");
  return convert(least, bits.type) + bits % convert(end - least, bits.type);
}

enum class Distribution : uint8_t { kUniform, kNormal, kTruncated };

Tensor draw(Op& c, Distribution distribution) {
  const Shape shape = c.integers(0);
  const int64_t count = product(shape);
  const Philox stream = stream_of(c, count);
  const Tensor words = stream.words(count, words_for(c.type()));
  const Tensor drawn = distribution == Distribution::kTruncated
                           ? truncated_normal(stream, count, c.type())
                       : distribution == Distribution::kNormal ? normal_from(words, c.type())
                       : is_integer(c.type())                  ? integers_from(c, words)
                                                               : uniform_from(words, c.type());
  return reshape(convert(slice_along(drawn, 0, 0, count), c.type()), shape);
}

Tensors key_and_counter(Op& c) {
  const Philox stream = scrambled(c[0]);
  Tensors results = {expand(stream.key, 0), stack({stream.low, stream.high}), c.code.integer(1)};
  results.resize(c.node.num_outputs());
  return results;
}

// A generator's variable holds the counter, then the key.
Tensor read_and_skip(Op& c) {
  require_philox(c, c[1]);
  const Tensor before = c.read(0);
  const Tensor state = convert(before, kLong);
  const Philox after = Philox{element(state, 2), element(state, 0), element(state, 1)}.moved_by(
      convert(c[2], kLong) * kBlocksReserved);
  c.write(0, dynamic_update(before, convert(stack({after.low, after.high}), before.type),
                            c.code.integers({0})));
  return slice_along(before, 0, 0, 3);
}

}  // namespace

Translations random_translations() {
  return {
      {"RandomUniform RandomUniformInt StatelessRandomUniform StatelessRandomUniformV2 "
       "StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformFullInt "
       "StatelessRandomUniformFullIntV2",
       +[](Op& c) { return draw(c, Distribution::kUniform); }},
      {"RandomStandardNormal StatelessRandomNormal StatelessRandomNormalV2",
       +[](Op& c) { return draw(c, Distribution::kNormal); }},
      {"TruncatedNormal StatelessTruncatedNormal StatelessTruncatedNormalV2",
       +[](Op& c) { return draw(c, Distribution::kTruncated); }},
      {"StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg", key_and_counter},
      {"StatelessRandomGetAlg", +[](Op& c) { return c.code.integer(1); }},
      {"RngReadAndSkip", read_and_skip},
  };
}

}  // namespace graphshard::hlo
