#include "analysis/compiled.h"
#include "ir/builder.h"
#include "ops/traits.h"
#include "passes/restructure.h"
#include "passes/rewiring.h"

namespace graphshard {
namespace {

bool gathers_rows(const ProgramFacts& facts, Use use) {
  const Node& user = *use.user;
  return use.input == 0 && user.is("GatherV2") && user.attr("batch_dims").integer() == 0 &&
         !is_compiled(user) && facts.of(user.input(2)).constant() == std::vector<int64_t>{0};
}

absl::flat_hash_set<const Node*> after(Node& first) {
  const std::vector<Node*> nodes = reached_from({&first}, [](const Node& node, const auto& reach) {
    for (const Use use : node.uses()) reach(*use.user);
  });
  return {nodes.begin(), nodes.end()};
}

// The gathers take the read's place in the order of effects. So what may write the variable later
// must need their indices anyway: it then neither comes before them, nor needs more inputs.
bool replace_read(const ProgramFacts& facts, Node& read) {
  const auto needs_elements = [](Use use) {
    return !use.is_control() && !has_trait(*use.user, kReadsShape);
  };
  const std::vector<Use> gathers = filtered(read.uses(), needs_elements);
  if (gathers.empty() || !facts.of(read.output()).has_static_shape() ||
      !std::ranges::all_of(gathers, [&](Use use) { return gathers_rows(facts, use); }))
    return false;
  const int variable = variable_number(*read.input(0).node);
  const auto names_it = [&](const Node& node) { return variable_number(node) == variable; };
  const auto may_write = [&](Node& node) {
    if (has_regions(node)) return any_within(std::vector{&node}, names_it);
    return declared_effect(node) == Effect::kWritesVariables &&
           std::ranges::any_of(node.inputs(), [&](Value input) { return names_it(*input.node); });
  };
  const auto later = after(read);
  const std::vector<Node*> writes = filtered(facts.order(read.graph()), [&](Node* node) {
    return later.contains(node) && may_write(*node);
  });
  for (const Use use : gathers) {
    Node& indices = *use.user->input(1).node;
    const auto needing = after(indices);
    const auto is_later = [&](const Node* write) {
      return write != &indices && needing.contains(write);
    };
    if (!std::ranges::all_of(writes, is_later)) return false;
  }
  for (const Use use : gathers) {
    Node& gather = *use.user;
    become(gather, "ResourceGather", {read.input(0), gather.input(1)},
           {{"dtype", attr::type(read.output().type())}});
    for (Node* earlier : read.controls()) gather.add_control(earlier);
    for (Node* write : writes) write->add_control(&gather);
  }
  // What is left of the read keeps the order, and copies nothing.
  for (const Use use : data_uses(read)) {
    const std::vector<int64_t> sizes = *facts.of(read.output()).static_shape().dims;
    const std::string zeros = encode_integers(DataType::kInt32, sizes, {});
    use.redirect(Builder(read.graph(), read.name()).constant(zeros));
    infer_attrs_from_inputs(*use.user);
  }
  become(read, "VarIsInitializedOp", {read.input(0)});
  read.remove_attr("_output_shapes");
  return true;
}

void gather_from_a_read(Node& gather) {
  Builder b(gather.graph(), gather.name());
  b.set_origin(gather.origin());
  Node* read =
      b.node("ReadVariableOp", {gather.input(0)}, {{"dtype", attr::copy(gather.attr("dtype"))}});
  for (Node* earlier : gather.controls()) read->add_control(earlier);
  become(gather, "GatherV2", {read->output(), gather.input(1), b.integer(0)});
}

// What the signatures do with one variable.
struct Accesses {
  std::vector<Node*> reads;
  std::vector<Node*> gathers;
  bool is_written = false;
  bool has_rows_written = false;
};

}  // namespace

bool avoid_table_copies(const ProgramFacts& facts) {
  const Program& program = facts.program();
  std::vector<Accesses> variables(program.variables.size());
  facts.walk_nodes(
      filtered(program.entries, &Entry::is_signature), [&](Node& node, Node* /*owner*/) {
        const int variable = node.inputs().empty() ? -1 : variable_number(*node.input(0).node);
        if (variable < 0 || program.variables[variable].is_opaque) return;
        Accesses& own = variables[variable];
        own.is_written |= declared_effect(node) == Effect::kWritesVariables;
        own.has_rows_written |= traits_of(node).work == Work::kUpdatesRows;
        if (is_manual(node) || is_compiled(node)) return;
        if (node.is("ReadVariableOp")) own.reads.push_back(&node);
        if (node.is("ResourceGather") && node.attr("batch_dims").integer() == 0 &&
            node.device().empty())
          own.gathers.push_back(&node);
      });
  bool has_changed = false;
  for (const Accesses& own : variables) {
    if (own.has_rows_written) {
      for (Node* read : own.reads) has_changed |= replace_read(facts, *read);
    } else if (!own.is_written && !own.reads.empty() && !own.gathers.empty()) {
      for (Node* gather : own.gathers) gather_from_a_read(*gather);
      has_changed = true;
    }
  }
  return has_changed;
}

}  // namespace graphshard
