#include "spmd/local_region.h"

#include "local/replication.h"
#include "support/error.h"

namespace graphshard {
namespace {

void mark_for_bucket(Node& node, const Mesh& mesh) {
  if (!node.is(kAllGatherOp) && !node.is(kReduceScatterOp) && !node.is(kAllReduceOp)) return;
  const int pieces = node.is(kAllGatherOp) ? mesh.num_shards(axes_of(node)) : 1;
  node.set_attr(kBucketedAttr, attr::integer(node.attr(kBytesAttr).integer() * pieces));
}

}  // namespace

LocalRegion::LocalRegion(Partitioning& partitioning, Function& global, Function& local,
                         LocalRegion* parent, Captures* captures)
    : partitioning_(partitioning),
      global_(global),
      local_(local),
      builder_(
          local.body(), partitioning.facts.symbols(),
          [this](uint32_t symbol) { return value_of_symbol(symbol); }, partitioning.local),
      parent_(parent),
      captures_(captures),
      effects_(global.body().id_limit()) {
  local.body().stop_listing_names();
  local.body().reserve(global.body().size());
}

absl::InlinedVector<MadeShard, 1>& LocalRegion::shards_of(Value value) const {
  return partitioning_.shards[partitioning_.facts.number(value)];
}

void LocalRegion::define(Value value, Value local) {
  const Facts& facts = partitioning_.facts.of(value);
  const Layout* layout = partitioning_.sharded.own_layout(value);
  if (local && facts.has_rank) builder_.state_shape(local, facts.dims, *layout);
  shards_of(value) = {{local, layout}};
}

void LocalRegion::make_given_form(Value value) {
  const Layout* given = partitioning_.sharded.layout_of(value);
  if (given == shards_of(value)[0].layout) return;
  const Value local = get(value, given);
  shards_of(value).insert(shards_of(value).begin(), {local, given});
}

const Layout& LocalRegion::layout_of(Value value) const {
  const auto& shards = shards_of(partitioning_.sharded.outermost(value));
  expect(!shards.empty(), "a value to be partitioned before it is used");
  return *shards[0].layout;
}

Value LocalRegion::capture(Value outer) {
  if (outer.node->is("Const") && !outer.node->has_attr(kOnceAttr) &&
      outer.node->attr("value").bytes().size() < 256) {
    return builder_.constant(outer.node->attr("value").tensor().bytes());
  }
  const auto [entry, is_new] = captures_->arg_numbers.try_emplace(outer, local_.args().size());
  if (is_new) {
    captures_->outer.push_back(outer);
    for (Function* region : captures_->regions) region->add_arg("outer", outer.type());
  }
  const Value arg = local_.args()[entry->second]->output();
  partitioning_.local.give_shape(arg, outer);
  return arg;
}

// A large tensor of one value is made in whatever layout is asked for. Null for any other.
Value LocalRegion::fill_anew(Value value, const Layout& layout) {
  constexpr double kLeastBytes = 4096;
  const Node& node = *value.node;
  const ProgramFacts& facts = partitioning_.facts;
  const Dims& sizes = facts.of(value).dims;
  if (layout.is_partial() || node.has_attr(kOnceAttr) || is_manual(node) ||
      !is_summable(value.type()) || facts.total_bytes(value) < kLeastBytes)
    return {};
  Value element;
  if (node.is("Const")) {
    const std::optional<std::string> scalar = node.attr("value").tensor().sole_element();
    if (scalar) element = builder_.constant(*scalar);
  } else if (node.is("Fill") && std::ranges::equal(facts.of(node.input(0)).contents, sizes)) {
    element = get_replicated(node.input(1));
  }
  if (!element) return {};
  std::vector<Size> shape;
  for (int d = 0; d < std::ssize(sizes); ++d)
    shape.push_back(builder_.extent(sizes[d], layout.at(d)));
  const Value filled = builder_.op("Fill", {builder_.vector(shape), element});
  builder_.state_shape(filled, sizes, layout);
  return filled;
}

Value LocalRegion::get(Value value, const Layout* layout) {
  const ShardedProgram& sharded = partitioning_.sharded;
  const auto convert = [&](Value global, const Shard& shard) {
    return reshard(builder_, shard, sharded.facts.of(global).dims, *layout,
                   sharded.facts.total_bytes(global));
  };
  if (const Value outer = sharded.facts.outer_value(value)) {
    const Layout* outside = sharded.with_own_units(outer, *layout);
    const Value captured = capture(parent_->get(outer, outside));
    return outside == layout ? captured : convert(outer, {captured, *outside});
  }
  for (const MadeShard& shard : shards_of(value)) {
    if (shard.layout == layout || sharded.facts.of(value).is_handle()) return shard.value;
  }
  const ValueForm* form = sharded.find_form(value, layout);
  const Layout* source =
      form != nullptr && form->source != nullptr ? form->source : &layout_of(value);
  Value made = fill_anew(value, *layout);
  if (!made) made = convert(value, {get(value, source), *source});
  if (form != nullptr && form->is_bucketed) mark_for_bucket(*made.node, sharded.mesh);
  shards_of(value).push_back({made, layout});
  return made;
}

Value LocalRegion::operand(const Node& node, int input) {
  const auto& layouts = partitioning_.sharded.split_of(node).layouts;
  const bool is_stated = input < std::ssize(layouts) && layouts[input] != nullptr;
  return is_stated ? get(node.input(input), layouts[input]) : get_as_is(node.input(input));
}

void LocalRegion::define_size(Dim symbol, Size size) {
  if (const auto id = partitioning_.facts.symbols().sole_symbol(symbol);
      id && !symbol_values_.contains(*id)) {
    symbol_values_[*id] = builder_.scalar(size);
  }
}

Value LocalRegion::value_of_symbol(uint32_t symbol) {
  if (const Value known = value_or(symbol_values_, symbol)) return known;
  const Value tensor = partitioning_.facts.symbols().at(symbol).tensor;
  const int d = partitioning_.facts.symbols().at(symbol).dimension;
  if (&tensor.node->graph() != &global_.body()) {
    expect(parent_ != nullptr, "a size to come from an enclosing region");
    const Value captured = capture(parent_->value_of_symbol(symbol));
    return symbol_values_[symbol] = captured;
  }
  const auto& shards = shards_of(tensor);
  expect(!shards.empty(), "a size to be known before it is used");
  const MadeShard* source = std::ranges::min_element(
      shards, {}, [&](const MadeShard& s) { return s.layout->at(d).axes.size(); });
  const Value own = builder_.local_size(source->value, d).value;
  const AxisList axes = source->layout->at(d).axes;
  state_varying_axes(own, axes.mask());
  return symbol_values_[symbol] = builder_.all_reduce(own, axes, Reduction::kAdd, sizeof(int64_t));
}

Node* LocalRegion::effect_of(const Node& global) const {
  expect(effects_[global.id()] != nullptr, "an effect to be partitioned before it is awaited");
  return effects_[global.id()];
}

}  // namespace graphshard
