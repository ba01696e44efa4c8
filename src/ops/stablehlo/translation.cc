#include "ops/stablehlo/translation.h"

#include "ops/skipped_rows.h"
#include "support/text.h"

namespace graphshard::hlo {
namespace {

// The limits are those of a shard, and would mislead.
constexpr std::string_view kOutOfRange = "an index is out of range";

const absl::flat_hash_map<std::string_view, Translation>& translation_table() {
  static const auto kTable = [] {
    absl::flat_hash_map<std::string_view, Translation> table;
    for (const auto family :
         {container_translations, contraction_translations, elementwise_translations,
          image_translations, indexing_translations, normalization_translations,
          random_translations, reduction_translations, shape_translations, slicing_translations,
          variable_translations, window_translations}) {
      for (const Translation& row : family()) {
        for (const std::string_view op : split(row.ops, ' ')) table.emplace(op, row);
      }
    }
    return table;
  }();
  return kTable;
}

struct Applying {
  Items operator()(std::string_view op) const {
    return {c.size() == 1 ? unary(op, c[0]) : binary(op, c[0], c[1])};
  }
  Items operator()(Tensor (*write)(X)) const { return {write(c[0])}; }
  Items operator()(Tensor (*write)(X, X)) const { return {write(c[0], c[1])}; }
  Items operator()(Tensor (*write)(Op&)) const { return {write(c)}; }
  Items operator()(Tensors (*write)(Op&)) const {
    const Tensors results = write(c);
    return {results.begin(), results.end()};
  }
  Items operator()(Items (*write)(Op&)) const { return write(c); }
  Items operator()(void (*write)(Op&)) const {
    write(c);
    return {};
  }

  Op& c;
};

}  // namespace

Tensor Op::tensor_of(const Item& item) {
  if (item.is(Item::Kind::kAbsent)) invalid("it reads a value that was never made");
  if (!item.is(Item::Kind::kTensor)) unsupported("it takes a container for a tensor");
  return unpadded(item.tensor);
}

Tensors Op::all(int first, int left_out) {
  return mapped(span_of(first, size() - left_out), [&](int operand) { return (*this)[operand]; });
}

int Op::place_of(std::string_view name) const {
  const std::vector<ArgSignature>& inputs = node.signature()->inputs;
  const auto found = std::ranges::find(inputs, name, &ArgSignature::name);
  return found == inputs.end() ? -1 : static_cast<int>(found - inputs.begin());
}

void Op::require_in_range(X indices, const Shape& limits) {
  const Tensor wide = convert(indices, DataType::kInt64);
  require((wide >= 0) & (wide < code.integers(limits, wide.type)), kOutOfRange);
}

Tensor Op::places_to_update(X indices, const Shape& limits) {
  Tensor places = convert(indices, DataType::kInt64);
  if (places.size() == 0 || takes_any_index()) return without_repeats(places);
  const Tensor is_foreign = equal(places, kForeignIndex) &
                            code.integer(node.has_attr(kSkipsForeignAttr), DataType::kBool);
  require(is_foreign | ((places >= 0) & (places < code.integers(limits, places.type))),
          kOutOfRange);
  return without_repeats(places);
}

Tensor Op::without_repeats(X places) {
  if (!node.has_attr(kSkipsRepeatsAttr) || places.size() == 0) return places;
  const Tensor is_first = equal(first_places(flatten(places)), iota(code, {places.size()}, 0));
  return select(reshape(is_first, places.shape), places, -1);
}

int Op::slot(int operand) {
  const Item handle = item(operand);
  if (!handle.is(Item::Kind::kHandle)) unsupported("it is not known which resource it takes");
  return handle.slot;
}

Item Op::held_by(int operand) {
  if (!has_value(slot(operand))) invalid("it reads a variable that has no value yet");
  return state(slot(operand));
}

void Op::write(int operand, X value) {
  if (!outlives_call(slot(operand))) return write_guarded(operand, value);
  const Tensor before = tensor_of(state(slot(operand)));
  if (value.shape != before.shape) unsupported("it changes a variable's shape");
  write_guarded(operand, select(is_sound(), value, before));
}

void Op::write_guarded(int operand, X value) { set_state(slot(operand), value); }

Items Translation::apply(Op& op) const { return std::visit(Applying{op}, write); }

const Translation* find_translation(const Node& node) {
  static const Translation kSum{"AddN", add_containers};
  static const Translation kZeros{"ZerosLike", zeros_like_container};
  if (node.num_outputs() == 1 && node.output_types()[0] == DataType::kVariant) {
    if (node.is(kSum.ops) || node.is(kZeros.ops)) return node.is(kSum.ops) ? &kSum : &kZeros;
  }
  static const Translation kUnique{"Unique", +[](Op& c) -> Tensors {
                                     return {c[0], convert(first_places(c[0]), c.type(1))};
                                   }};
  if (node.has_attr(kKeepsRepeatsAttr)) return &kUnique;
  const auto found = translation_table().find(node.op());
  return found == translation_table().end() ? nullptr : &found->second;
}

std::vector<std::string_view> translated_ops() {
  std::vector<std::string_view> ops =
      mapped(translation_table(), [](const auto& row) { return row.first; });
  std::ranges::sort(ops);
  return ops;
}

}  // namespace graphshard::hlo
