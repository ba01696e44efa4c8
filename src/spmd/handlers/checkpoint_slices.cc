#include "spmd/handlers/checkpoint_slices.h"

#include "ir/diagnostics.h"
#include "ops/kernels.h"
#include "support/text.h"

namespace graphshard {

std::vector<Listed> listed_tensors(const Node& node, size_t count) {
  const auto strings = [&](int operand) {
    const TensorView tensor = node.input(operand).node->attr("value").tensor();
    if (tensor.shape().num_elements() != static_cast<int64_t>(count))
      fail_at(node, "it needs a key for each tensor");
    return tensor.strings();
  };
  const std::vector<std::string_view> keys = strings(1);
  const std::vector<std::string_view> slices = strings(2);
  std::vector<Listed> listed;
  for (size_t i = 0; i < count; ++i) listed.push_back({static_cast<int>(i), keys[i], slices[i]});
  return listed;
}

bool can_be_sliced(OpPartitioner& n, int tensor, DataType type, const Layout& layout) {
  constexpr std::array kTypes = {DataType::kFloat, DataType::kDouble, DataType::kBfloat16,
                                 DataType::kInt8,  DataType::kUint8,  DataType::kInt32,
                                 DataType::kInt64, DataType::kBool,   DataType::kComplex64};
  const auto may_be_empty = [&](const Layout::Cut& cut) {
    return cut.split.may_be_shorter(n.sizes(tensor)[cut.dimension], 1, n.mesh());
  };
  return is_one_of(type, kTypes) && n.rank(tensor) <= kHighestSlicedRank &&
         n.facts(tensor).static_shape().num_elements() > 0 &&
         std::ranges::none_of(layout.cuts(), may_be_empty);
}

SliceNames::SliceNames(OpPartitioner& n, SpanOf span_of) : n_(n), span_of_(std::move(span_of)) {
  if (span_of_) return;
  span_of_ = [&b = n.builder()](Dim size, Split split) {
    return Span{b.begin(size, split), b.extent(size, split)};
  };
}

// "8 8 0,8:2,2": the key's shape, then a start and a length for each dimension. A partitioned
// variable is such a slice already, and its shards are slices of that.
SliceNames::Kind SliceNames::describe(const SlicedTensor& item) const {
  const std::string_view listed = item.listed.slice;
  if (item.layout.is_replicated()) return {std::string(listed)};
  const size_t last_space = listed.rfind(' ');
  const std::vector<std::string_view> spans = split(listed.substr(last_space + 1), ':');
  Kind kind{std::string(listed.substr(0, last_space + 1))};
  const auto spell = [&](Size size) {
    if (!size.is_static()) kind.numbers.push_back(size.value);
    return size.is_static() ? std::to_string(size.number) : "%s";
  };
  std::vector<std::string> own;
  bool is_all = true;
  for (int d = 0; d < n_.rank(item.tensor); ++d) {
    const Dim size = n_.sizes(item.tensor)[d];
    const Split cut = item.layout.at(d);
    const Span span = cut.is_replicated() ? Span{0, size.scale} : span_of_(size, cut);
    is_all &= span.length.is(size.scale);
    if (listed.empty()) kind.text += fmt::format("{} ", size.scale);
    const int64_t offset =
        d < std::ssize(spans) ? parse_integer(split(spans[d], ',')[0]).value_or(0) : 0;
    own.push_back(spell(n_.builder().add(offset, span.begin)));
    own.back() += "," + spell(span.length);
  }
  kind.text += join(own, ":");
  return is_all ? Kind{std::string(listed)} : kind;
}

size_t SliceNames::kind_of(const SlicedTensor& item) {
  Key key{item.listed.slice, {}};
  for (const auto& [d, cut] : item.layout.cuts())
    key.second.insert(key.second.end(), {~d, cut.axes.key(), cut.unit.scale});
  for (int d = 0; !item.layout.is_replicated() && d < n_.rank(item.tensor); ++d)
    key.second.push_back(n_.sizes(item.tensor)[d].scale);
  const auto [number, is_new] = kind_numbers_.try_emplace(std::move(key), kinds_.size());
  if (is_new) kinds_.push_back(describe(item));
  return number->second;
}

Value SliceNames::spelt(Kind& kind) const {
  LocalBuilder& b = n_.builder();
  if (kind.spelt) return kind.spelt;
  if (kind.numbers.empty()) return kind.spelt = b.string(kind.text);
  return kind.spelt = b.op("StringFormat", kind.numbers, {{"template", attr::string(kind.text)}});
}

std::vector<Value> SliceNames::operands(Value prefix, std::span<const SlicedTensor> items) {
  LocalBuilder& b = n_.builder();
  std::vector<std::string> keys;
  std::vector<size_t> kinds;  // Those of these items.
  absl::flat_hash_map<size_t, int64_t> places;
  std::vector<int64_t> picks;
  for (const SlicedTensor& item : items) {
    keys.emplace_back(item.listed.key);
    const auto [place, is_new] = places.try_emplace(kind_of(item), kinds.size());
    if (is_new) kinds.push_back(place->first);
    picks.push_back(place->second);
  }
  const auto is_static = [&](size_t kind) { return kinds_[kind].numbers.empty(); };
  if (std::ranges::all_of(kinds, is_static)) {
    const auto text_of = [&](int64_t pick) { return kinds_[kinds[pick]].text; };
    return {prefix, b.strings(keys), b.strings(mapped(picks, text_of))};
  }
  const std::vector<Value> texts = mapped(kinds, [&](size_t kind) { return spelt(kinds_[kind]); });
  return {prefix, b.strings(keys),
          b.op("GatherV2", {b.op("Pack", texts), b.integers(picks), b.integer(0)})};
}

Node* run_on_some_devices(LocalBuilder& b, Size turn, const std::vector<Value>& operands,
                          std::vector<DataType> types,
                          const std::function<Node*(Builder&, const std::vector<Value>&)>& work) {
  if (turn.is(0)) return work(b, operands);
  // A conditional must have a result.
  types.push_back(DataType::kInt32);
  std::vector<FunctionRef> branches;
  for (const bool runs : {true, false}) {
    Function* branch = b.graph().module().add_function(runs ? "use_checkpoint" : "skip_checkpoint");
    const std::vector<Value> args =
        mapped(operands, [&](Value v) { return branch->add_arg("operand", v.type())->output(); });
    Builder inner(branch->body());
    if (runs) {
      Node* made = work(inner, args);
      branch->add_control_result(made);
      for (const Value output : made->outputs()) branch->add_result("tensor", output);
    }
    for (size_t i = branch->results().size(); i < types.size(); ++i)
      branch->add_result("nothing", inner.constant(encode_reals(types[i], {}, {})));
    branches.push_back({branch->name()});
  }
  std::vector<Value> inputs = {b.scalar(turn, DataType::kInt32)};
  inputs.insert(inputs.end(), operands.begin(), operands.end());
  return b.node("Case", inputs,
                {{"branches", attr::functions(branches)}, {"Tout", attr::types(types)}});
}

int stage_of_variable(const OpPartitioner& n, Value handle) {
  const int variable = variable_number(*handle.node);
  return variable < 0 ? StepPlan::kOpen : n.region().partitioning().options.step.stage_of(variable);
}

}  // namespace graphshard
