#include "spmd/failure_marks.h"

#include <array>

#include "analysis/compiled.h"
#include "analysis/result_sets.h"
#include "local/effects.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

// Whether the operands are known to agree on the size of each factor.
bool shapes_fit(const ProgramFacts& facts, const Node& node) {
  const Rule& rule = facts.rule(node);
  if (!rule.why_replicated.empty() || std::ranges::any_of(rule.details, &DimDetail::may_broadcast))
    return false;
  for (int i = 0; i < node.num_inputs(); ++i) {
    const Facts& operand = facts.of(node.input(i));
    if (!operand.has_rank || operand.is_handle()) return false;
    for (int d = 0; d < operand.rank(); ++d) {
      const int factor = rule.factor_of(i, d);
      const Dim size = operand.dims[d];
      if (factor == kWhole ? !size.is_static() : size != rule.factors[factor].size) return false;
    }
  }
  return true;
}

bool has_known_sizes(const ProgramFacts& facts, Node& node) {
  if (!facts.rule(node).why_replicated.empty()) return false;
  const bool joins = node.is("Pack") || node.is("ConcatV2") || node.is("Fill");
  for (int t = 0; t < node.num_inputs() + node.num_outputs(); ++t) {
    const Facts& known = facts.of(tensor_of(node, t));
    const bool gives_sizes = !joins && t > 0 && t < node.num_inputs() && !node.is("Split");
    if (!known.has_static_shape() || (gives_sizes && !known.constant())) return false;
  }
  return true;
}

bool has_positive_divisor(const ProgramFacts& facts, const Node& node) {
  const std::optional<std::vector<int64_t>> values = facts.of(node.input(1)).constant();
  return values && std::ranges::all_of(*values, [](int64_t v) { return v > 0; });
}

bool op_may_fail(const ProgramFacts& facts, Node& node) {
  switch (traits_of(node).fails) {
    case Fails::kNever:
      return false;
    case Fails::kIfShapesDiffer:
      return !shapes_fit(facts, node);
    case Fails::kIfSizesAreWrong:
      return !has_known_sizes(facts, node);
    case Fails::kIfDivisorIsZero:
      return !shapes_fit(facts, node) ||
             (!is_floating(node.output().type()) && !has_positive_divisor(facts, node));
    case Fails::kByValues:
      break;
  }
  return true;
}

bool is_fixed_in_call(const Symbols& symbols, Dim size, const Function& entry) {
  if (size.is_unknown()) return false;
  return std::ranges::all_of(symbols.symbols_in(size), [&](uint32_t symbol) {
    return symbols.at(symbol).tensor.node->graph().function() == &entry;
  });
}

// Whether the node fails each time that a call runs it, or never: that hangs only on sizes from
// outside all loops.
bool is_steady(Partitioning& all, const Node& node) {
  if (node.is_stateful() || has_regions(node)) return false;
  const auto are_fixed = [&](const auto& sizes) {
    return std::ranges::all_of(sizes, [&](Dim size) {
      return is_fixed_in_call(all.facts.symbols(), size, *all.writing_entry);
    });
  };
  const Fails failure = traits_of(node).fails;
  for (int i = 0; i < node.num_inputs(); ++i) {
    const Facts& operand = all.facts.of(node.input(i));
    const bool values_count = failure == Fails::kByValues ||
                              (!is_floating(node.input(i).type()) && failure != Fails::kNever);
    const bool has_fixed_values =
        operand.gradient_axes != nullptr || (operand.has_contents && are_fixed(operand.contents));
    if (operand.gradient_axes == nullptr && (!operand.has_rank || !are_fixed(operand.dims)))
      return false;
    if (values_count && !has_fixed_values) return false;
  }
  return true;
}

// The other nodes reshard operands or compute sizes, which earlier writes may come to share.
bool does_the_work(const Node& local, const Node& global) {
  return local.op() == global.op() || is_device_write(local) ||
         (traits_of(local).fails == Fails::kByValues && !local.is("Range"));
}

// A scatter stops at a bad index with the earlier rows written, and on one device sooner than on
// another. So what would make a write fail is checked before it, by nodes that change nothing.
class WriteChecker {
 public:
  WriteChecker(LocalRegion& region, Node& write)
      : region_(region), facts_(region.partitioning().facts), b_(region.builder()), write_(write) {}

  // The write has just been partitioned. Returns false if it may fail even so: it then does on all
  // devices alike, and before it has changed anything.
  bool run() {
    const Facts& handle = facts_.of(write_.input(0));
    if (!handle.is_handle()) return false;
    const Facts& variable = facts_.element(handle.container);
    if (write_.is("DestroyResourceOp")) return true;
    if (write_.is("AssignVariableOp") && !write_.attr("validate_shape").boolean()) return true;
    if (write_.is("RngReadAndSkip")) return facts_.of(write_.input(2)).has_static_shape();
    if (write_.is("ResourceCountUpTo") || write_.is("ResourceStridedSliceAssign")) return false;
    if (traits_of(write_).work == Work::kUpdatesRows) return check_indexed(variable);
    return variable.has_static_shape() && check_operands(variable.dims, -1);
  }

 private:
  void require(Value condition, std::string_view complaint) {
    const std::string message =
        fmt::format("{} ({}): {}", write_.origin().node, write_.op(), complaint);
    region_.effect_of(write_)->add_control(b_.require(condition, message));
  }

  // Each tensor operand must be a scalar, or have these sizes.
  bool check_operands(const Dims& sizes, int indices) {
    const bool takes_scalars = !write_.op().starts_with("Assign");
    for (int i = 1; i < write_.num_inputs(); ++i) {
      const Value value = write_.input(i);
      const Facts& operand = facts_.of(value);
      if (i == indices || operand.is_handle()) continue;
      if (!operand.has_rank && !takes_scalars) {
        region_.effect_of(write_)->add_control(
            b_.ensure_shape(region_.get_replicated(value), sizes).node);
        continue;
      }
      if (operand.has_rank && operand.dims.empty() && takes_scalars) continue;
      if (!operand.has_rank || operand.dims.size() != sizes.size()) return false;
      for (size_t d = 0; d < sizes.size(); ++d) {
        if (operand.dims[d] == sizes[d]) continue;
        require(b_.equal(b_.global_size(operand.dims[d]), b_.global_size(sizes[d])),
                "the update's shape does not fit the variable");
      }
    }
    return true;
  }

  // The sizes that an index is held against: a scalar, or a vector if each index is one.
  Value bounds(const Facts& variable, Value indices, bool are_vectors) {
    Value sizes;
    if (variable.has_static_shape()) {
      sizes = b_.integers(*variable.static_shape().dims, DataType::kInt64);
    } else {
      sizes = b_.op("VariableShape", {region_.get_as_is(write_.input(0))},
                    {{"out_type", attr::type(DataType::kInt64)}});
      for (const Node* earlier : write_.controls())
        sizes.node->add_control(region_.effect_of(*earlier));
    }
    if (!are_vectors) return b_.scalar(b_.element(sizes, 0));
    const Value shape = b_.shape_of(indices);
    const Value last =
        b_.cast(b_.op("Sub", {b_.op("Rank", {indices}), b_.integer(1)}), DataType::kInt64);
    return b_.slice(sizes, 1, 0, 0, Size(b_.op("GatherV2", {shape, last, b_.integer(0)})));
  }

  void check_range(const Facts& variable, int operand, bool are_vectors) {
    const Value indices = b_.cast(region_.get_replicated(write_.input(operand)), DataType::kInt64);
    const Value is_inside =
        b_.op("LogicalAnd", {b_.op("GreaterEqual", {indices, b_.scalar(0)}),
                             b_.op("Less", {indices, bounds(variable, indices, are_vectors)})});
    require(b_.reduce("All", b_.flatten(is_inside), {0}, false),
            "an index is not in the range of the variable's rows");
  }

  bool check_indexed(const Facts& variable) {
    const int operand = indices_operand(write_);
    const bool are_vectors = write_.op().find("ScatterNd") != std::string_view::npos;
    if (variable.has_rank && variable.dims.empty()) return false;
    // XLA skips such an index too.
    if (!region_.partitioning().kernels.skips_bad_indices && !is_compiled(write_) &&
        write_.attr("bad_indices_policy").string() != "IGNORE")
      check_range(variable, operand, are_vectors);

    const Facts& indices = facts_.of(write_.input(operand));
    if (!variable.has_static_shape() || !indices.has_rank) return false;
    if (write_.is("ResourceScatterDiv") && !is_floating(write_.input(2).type())) return false;
    Dims sizes = indices.dims;
    int64_t depth = 1;
    if (are_vectors) {
      if (sizes.size() < 2 || !sizes.back().is_static() || sizes.back().scale > variable.rank())
        return false;
      depth = sizes.back().scale;
      sizes.pop_back();
    }
    sizes.insert(sizes.end(), variable.dims.begin() + depth, variable.dims.end());
    return check_operands(sizes, operand);
  }

  LocalRegion& region_;
  const ProgramFacts& facts_;
  LocalBuilder& b_;
  Node& write_;
};

}  // namespace

void FailureMarks::note(Node& node, size_t first_id) {
  Partitioning& all = region_.partitioning();
  const size_t end_id = region_.local().body().id_limit();
  if (all.writing_entry == nullptr || first_id == end_id || is_function_result(node)) return;
  const bool writes = is_device_write(node) && !all.facts.runs_once(node);
  const bool fails = writes ? !WriteChecker(region_, node).run()
                            : !has_regions(node) && op_may_fail(all.facts, node);
  const bool steady = !region_.is_entry() && is_steady(all, node);
  if (fails || steady || node.has_attr(kEpochAttr) || node.has_attr(kNeededByAttr))
    made_.push_back({&node, first_id, region_.local().body().id_limit(), fails, steady});
}

void FailureMarks::finish() {
  if (made_.empty()) return;
  const std::array marks = {attr::boolean(true), attr::boolean(false)};
  auto made = made_.begin();
  for (Node* local : region_.local().body().nodes()) {
    while (made != made_.end() && made->end_id <= local->id()) ++made;
    if (made == made_.end()) return;
    if (local->id() < made->first_id || local->inputs().empty() || is_collective(*local)) continue;
    const Node& global = *made->global;
    // Of the nodes that stand for a write, only the op itself can fail.
    const bool fails = made->may_fail && (!is_device_write(global) || local->op() == global.op());
    if (fails || may_fail(*local)) local->set_attr(kMayFailAttr, marks.at(made->is_steady ? 1 : 0));
    // Where sizes were taken to be equal, the op leaves its failure to a check before it.
    const bool is_checked =
        !region_.partitioning().equated_sizes.empty() && does_the_work(*local, global);
    if (global.has_attr(kNeededByAttr) && (may_fail(*local) || has_regions(*local) || is_checked)) {
      region_.local().add_control_result(local)->set_attr(kNeededByAttr,
                                                          global.attr(kNeededByAttr));
    }
    if (global.has_attr(kEpochAttr) && does_the_work(*local, global))
      local->set_attr(kEpochAttr, global.attr(kEpochAttr));
  }
}

}  // namespace graphshard
