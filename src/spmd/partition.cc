#include "spmd/partition.h"

#include "analysis/compiled.h"
#include "analysis/result_sets.h"
#include "ir/diagnostics.h"
#include "ir/traversal.h"
#include "local/effects.h"
#include "local/replication.h"
#include "local/stand_ins.h"
#include "spmd/failure_marks.h"
#include "spmd/handlers.h"

namespace graphshard {
namespace {

void partition_region(LocalRegion& region);

// A value may be resharded or measured before it is known to be needed, so its stand-in must have
// its shape.
Value stand_in_for(LocalRegion& branch, Value output) {
  LocalBuilder& b = branch.builder();
  Symbols& symbols = branch.partitioning().facts.symbols();
  const Facts& facts = branch.partitioning().facts.of(output);
  const Layout& layout = *branch.partitioning().sharded.layout_of(output);
  std::vector<Size> sizes;
  for (int d = 0; d < facts.rank(); ++d) {
    const std::optional<uint32_t> symbol = symbols.sole_symbol(facts.dims[d]);
    const bool is_free = symbol && symbols.at(*symbol).tensor == output;
    sizes.push_back(is_free ? 0 : b.extent(facts.dims[d], layout.at(d)));
  }
  const Value zeros = b.zeros(b.vector(sizes), output.type());
  if (branch.partitioning().options.has_static_shapes)
    zeros.node->set_attr(kStandInAttr, attr::boolean(true));
  return zeros;
}

// Makes the local loop or conditional, whose regions take `captures` after its own operands.
void finish_owner(LocalRegion& outer, Node& owner, std::vector<Value> operands,
                  const Captures& captures, const NewAttrs& attrs) {
  operands.insert(operands.end(), captures.outer.begin(), captures.outer.end());
  Node* local = outer.builder().named(owner.name(), owner.op(), operands, attrs);
  for (const Node* earlier : owner.controls()) local->add_control(outer.effect_of(*earlier));
  outer.define_effect(owner, local);
  local->set_origin(owner.origin());
  for (const std::string_view key : {kManualAttr, kPlaceAttr}) {
    if (owner.has_attr(key)) local->set_attr(key, owner.attr(key));
  }
  if (Partitioning& all = outer.partitioning(); all.options.states_costs && owner.is(kLoopOp))
    all.local.iterations[local] = expected_iterations(all.facts, owner);
  for (int i = 0; i < owner.num_outputs(); ++i) outer.define(owner.output(i), local->output(i));
  for (const Value output : owner.outputs()) check_equated_sizes(outer, output);
}

void partition_loop(LocalRegion& outer, Node& loop) {
  const Partitioning& all = outer.partitioning();
  Function& body = *regions_of(loop)[0];
  Function* local = all.local.module->add_function(body.name());
  Captures captures{{local}};
  LocalRegion inner(outer.partitioning(), body, *local, &outer, &captures);
  for (const Value output : loop.outputs()) {
    inner.define(body.args()[output.index]->output(),
                 local->add_arg("carried", output.type())->output());
  }
  for (int i = 0; i < loop.num_outputs(); ++i) check_equated_sizes(inner, body.args()[i]->output());
  partition_region(inner);
  std::vector<Value> operands;
  outer.builder().work_for(loop);
  for (int i = 0; i < loop.num_outputs(); ++i) {
    local->add_result("next", inner.operand(*body.results()[i], 0));
    operands.push_back(outer.operand(loop, i));
  }
  remove_unused(*local);
  finish_owner(outer, loop, operands, captures,
               {{"T", attr::types(types_of(operands))},
                {"Tin", attr::types(types_of(captures.outer))},
                {"body", attr::function({local->name()})}});
}

void partition_conditional(LocalRegion& outer, Node& conditional) {
  const Partitioning& all = outer.partitioning();
  const std::vector<Function*> branches = regions_of(conditional);
  Captures captures;
  std::vector<FunctionRef> names;
  for (const Function* branch : branches) {
    captures.regions.push_back(all.local.module->add_function(branch->name()));
    names.push_back({captures.regions.back()->name()});
  }
  for (size_t i = 0; i < branches.size(); ++i) {
    Function& local = *captures.regions[i];
    LocalRegion inner(outer.partitioning(), *branches[i], local, &outer, &captures);
    partition_region(inner);
    for (int r = 0; r < conditional.num_outputs(); ++r) {
      const Value result = branches[i]->results()[r]->input(0);
      const Facts& facts = all.facts.of(conditional.output(r));
      const bool needs_shape = is_stand_in(*result.node) && facts.rank() > 0 &&
                               !facts.is_handle() && result.type() != DataType::kVariant;
      local.add_result("result", needs_shape ? stand_in_for(inner, conditional.output(r))
                                             : inner.operand(*branches[i]->results()[r], 0));
    }
    remove_unused(local);
  }
  outer.builder().work_for(conditional);
  finish_owner(
      outer, conditional, {outer.operand(conditional, 0)}, captures,
      {{"Tout", attr::copy(conditional.attr("Tout"))}, {"branches", attr::functions(names)}});
}

// The device's value stays the same. It only becomes, or ceases to be, the shard of a tensor.
void cross_manual_bound(LocalRegion& region, Node& bound) {
  const Partitioning& all = region.partitioning();
  const int full_tensor = bound.is(kFullToShardOp) ? 0 : 1;
  const Value full = tensor_of(bound, full_tensor);
  const Layout& tiled = *all.sharded.split_of(bound).layouts[full_tensor];
  std::vector<int64_t> counts = bound.attr("counts").integers();
  counts.resize(std::max<size_t>(counts.size(), all.facts.of(full).rank()), 1);
  for (int d = 0; d < std::ssize(counts); ++d) {
    if (all.mesh.num_shards(tiled.at(d).axes) != counts[d]) {
      fail_at(bound, "dimension {} cannot be cut into {} tiles: the tensor's layout is {}{}", d,
              counts[d], tiled.to_string(all.mesh),
              all.facts.of(full).has_rank ? "" : ", as its rank is unknown");
    }
  }
  region.builder().work_for(bound);
  region.define(bound.output(), region.operand(bound, 0));
}

void partition_region(LocalRegion& region) {
  FailureMarks marks(region);
  const std::vector<Node*>& order = region.partitioning().facts.order(region.global().body());
  for (size_t at = 0; at < order.size(); ++at) {
    prefetch_after(order, at);
    Node* node = order[at];
    const size_t first_id = region.local().body().id_limit();
    if (node->is(kLoopOp)) {
      partition_loop(region, *node);
    } else if (node->is("Case")) {
      partition_conditional(region, *node);
    } else if (bounds_manual_region(*node)) {
      cross_manual_bound(region, *node);
    } else if (node->is("_ControlRetval")) {
      Node* result = region.local().add_control_result(region.effect_of(*node->controls()[0]));
      if (node->has_attr(kNeededByAttr)) result->set_attr(kNeededByAttr, node->attr(kNeededByAttr));
    } else if (!is_interface(*node)) {
      OpPartitioner(region, *node).run();
      if (is_compiled(*node)) mark_compiled_helpers(region, *node, first_id);
    }
    marks.note(*node, first_id);
  }
  marks.finish();
}

// Shards are cut by the sizes that an input is known to have, also the shards of what is computed
// from it. One that lacks them must be an error, and not lose rows unnoticed.
void take_input(LocalRegion& region, Node& arg, Value fed) {
  const Partitioning& all = region.partitioning();
  region.builder().work_for(arg);
  const Facts& facts = all.facts.of(arg.output());
  if (facts.has_rank) region.builder().state_shape(fed, facts.dims, {});
  const bool has_fixed_size = std::ranges::any_of(facts.dims, &Dim::is_static);
  if (fed.type() != DataType::kResource &&
      (has_fixed_size || !all.sharded.layout_of(arg.output())->is_replicated())) {
    fed = region.builder().op("EnsureShape", {fed}, {{"shape", attr::shape(facts.static_shape())}});
  }
  region.define(arg.output(), fed);
}

Function* partition_entry(Partitioning& all, Function& entry) {
  Function* local = all.local.module->add_function(entry.name());
  if (has_separate_results(entry) && !all.options.gives_all_results)
    local->set_attr(kSeparateResultsAttr, attr::boolean(true));
  all.writing_entry = writes_variables(entry) ? &entry : nullptr;
  LocalRegion region(all, entry, *local);
  for (Node* arg : entry.args())
    take_input(region, *arg, local->add_arg(arg->name(), arg->output().type())->output());
  for (Node* arg : entry.args()) {
    region.builder().work_for(*arg);
    check_equated_sizes(region, arg->output());
    region.make_given_form(arg->output());
  }
  partition_region(region);
  for (const Node* result : entry.results()) {
    region.builder().work_for(*result->input(0).node);
    local->add_result("result", region.operand(*result, 0));
  }
  remove_unused(*local);
  return local;
}

// Each shard may differ between devices only along the axes that its layout names.
void verify_against_layouts(const Partitioning& all) {
  const Replication replication(all.local);
  replication.verify();
  all.facts.walk_nodes(all.sharded.entries, [&](Node& node, const Node* owner) {
    if (is_manual(node) || bounds_manual_region(node) || (owner != nullptr && is_manual(*owner)))
      return;
    for (int r = 0; r < node.num_outputs(); ++r) {
      for (const auto& [value, layout] : all.shards[all.facts.number(node.output(r))]) {
        // The layout of a handle is that of its container.
        if (!value || value.node->is_removed() || value.node->uses().empty() ||
            value.type() == DataType::kResource || value.type() == DataType::kVariant)
          continue;
        replication.verify_value(value, layout->split_axes() | layout->partial_axes());
      }
    }
  });
}

}  // namespace

LocalProgram partition(const ShardedProgram& sharded, const Target& target,
                       const PartitionOptions& options) {
  expect(target.num_devices() == sharded.mesh.num_devices() * options.step.num_stages(target.mesh),
         "a device for each place in the mesh");
  const ProgramFacts& facts = sharded.facts;
  const Program& program = facts.program();
  LocalProgram local{
      options.is_trial ? program.module->scratch_sibling() : program.module->sibling(),
      sharded.mesh};
  register_local_ops(*local.module);
  for (int v = 0; v < std::ssize(program.variables); ++v) {
    local.variables.push_back({program.variables[v], *sharded.containers[v]});
    local.variables.back().variable.shape = facts.element(v).static_shape();
  }
  local.replicated_ops = sharded.replicated_ops;
  if (!target.has_gpus) local.host_state = program.host_state;
  local.step = options.step;
  local.hardware = options.hardware;
  Partitioning all{sharded, target, options, local};
  all.shards.resize(facts.num_values());
  for (uint32_t id = 0; id < all.facts.symbols().size(); ++id) {
    const Symbols::Symbol& symbol = all.facts.symbols().at(id);
    if (symbol.equal_to) all.equated_sizes[symbol.tensor].push_back(symbol.dimension);
  }
  for (const Entry& entry : sharded.entries)
    local.entries.push_back({entry.key, partition_entry(all, *entry.function), entry.is_signature});
  if (!options.is_trial) verify_against_layouts(all);
  return local;
}

}  // namespace graphshard
