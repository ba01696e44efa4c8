#include "spmd/loop_exchanges.h"

#include <absl/container/flat_hash_map.h>

#include "ir/builder.h"
#include "ir/traversal.h"
#include "ops/description.h"
#include "spmd/spread_update.h"

namespace graphshard {
namespace {

// What a loop does, the regions inside it included.
struct LoopEffects {
  struct Accesses {
    int count = 0;
    bool has_write = false;
  };

  void add(Function& region) {
    for (const Node* node : region.body().nodes()) {
      for (Function* inner : regions_of(*node)) add(*inner);
      may_stop_early |= node->has_attr(kOnceAttr);
      if (!node->has_attr(kVariableAttr)) continue;
      Accesses& accesses = variables[node->attr(kVariableAttr).integer()];
      for (const Use use : node->uses()) {
        const OpRow* row = find_op_row(use.user->op());
        ++accesses.count;
        accesses.has_write |= row == nullptr || row->effect != Effect::kReadsVariables;
      }
    }
  }

  absl::flat_hash_map<int64_t, Accesses> variables;
  // It has an iterator, an assertion or the like, whose error the caller may well expect.
  bool may_stop_early = false;
};

bool always_runs(const Node& loop) {
  const Node& go_on = *loop.input(0).node;
  return go_on.is("Const") && go_on.attr("value").tensor().integers() == std::vector<int64_t>{1};
}

class LoopExchanges {
 public:
  LoopExchanges(Node& loop, const LocalProgram& program, const Mesh& mesh)
      : loop_(loop), body_(*regions_of(loop)[0]), program_(program), mesh_(mesh) {
    effects_.add(body_);
  }

  void run() {
    hoist();
    if (!effects_.may_stop_early) sink();
  }

 private:
  // Null unless the handle is a variable's, all of whose uses are known.
  const LoopEffects::Accesses* accesses_of(Value handle) const {
    if (!handle.node->has_attr(kVariableAttr)) return nullptr;
    const int64_t variable = handle.node->attr(kVariableAttr).integer();
    return program_.variables[variable].variable.is_opaque ? nullptr
                                                           : &effects_.variables.at(variable);
  }

  // If the loop may run no times, what goes before it must be unable to fail.
  bool can_go_before(const Node& node, bool loop_always_runs) const {
    if (!node.controls().empty() || node.has_attr(kOnceAttr) || has_regions(node)) return false;
    if (node.is("ReadVariableOp")) {
      const LoopEffects::Accesses* accesses = accesses_of(node.input(0));
      return accesses != nullptr && !accesses->has_write;
    }
    if (is_exchange(node) || node.is("VarHandleOp") || node.is(kShardIndexOp)) return true;
    return !node.is_stateful() && (loop_always_runs || node.is("Const") || node.is("Cast"));
  }

  std::vector<Node*> invariant_exchanges() const {
    const bool loop_always_runs = always_runs(loop_);
    std::vector<bool> is_invariant(body_.body().id_limit());
    for (size_t i = num_carried(loop_); i < body_.args().size(); ++i)
      is_invariant[body_.args()[i]->id()] = true;
    std::vector<Node*> found;
    // What is gathered before the loop stays whole all through it, and a model may be split just
    // because it does not fit that way.
    int64_t room = 2 * kLargestBucket;
    for (Node* node : region_order(body_)) {
      const auto stays = [&](Value input) -> bool { return is_invariant[input.node->id()]; };
      if (is_function_arg(*node) || is_function_result(*node) ||
          !std::all_of(node->inputs().begin(), node->inputs().end(), stays) ||
          !can_go_before(*node, loop_always_runs))
        continue;
      if (node->is(kAllGatherOp)) {
        const int64_t bytes = node->attr(kBytesAttr).integer() * mesh_.num_shards(axes_of(*node));
        if (bytes > room) continue;
        room -= bytes;
      }
      is_invariant[node->id()] = true;
      if (is_exchange(*node)) found.push_back(node);
    }
    return found;
  }

  void hoist() {
    const std::vector<Node*> exchanges = invariant_exchanges();
    if (exchanges.empty()) return;
    absl::flat_hash_map<const Node*, Value> operands;
    for (int i = 0; i < loop_.num_inputs(); ++i) operands[body_.args()[i]] = loop_.input(i);
    absl::flat_hash_map<const Node*, Node*> copies;
    for (const Node* node : needed_in_order(body_.body(), exchanges)) {
      if (is_function_arg(*node)) continue;
      Node* copy = copies[node] = loop_.graph().add_copy(*node, node->name());
      for (const Value input : node->inputs()) {
        copy->add_input(is_function_arg(*input.node) ? operands.at(input.node)
                                                     : copies.at(input.node)->output(input.index));
      }
      if (!node->is("ReadVariableOp")) continue;
      for (Node* earlier : loop_.controls()) copy->add_control(earlier);
    }
    std::vector<DataType> types = loop_.attr("Tin").types();
    for (Node* exchange : exchanges) {
      types.push_back(exchange->output().type());
      loop_.add_input(copies.at(exchange)->output());
      body_.body().replace_all_uses(exchange, body_.add_arg("outer", types.back()));
    }
    loop_.set_attr("Tin", attr::types(types));
    prune(body_.body());
  }

  bool only_adds_a_sum(const Node& write) const {
    if (!write.is("AssignAddVariableOp") && !write.is("AssignSubVariableOp")) return false;
    const LoopEffects::Accesses* accesses = accesses_of(write.input(0));
    const Node& sum = *write.input(1).node;
    return accesses != nullptr && accesses->count == 1 && write.controls().empty() &&
           sum.is(kAllReduceOp) && reduction_of(sum) == Reduction::kAdd && sum.uses().size() == 1;
  }

  void sink() {
    std::vector<Node*> writes = body_.body().nodes();
    std::erase_if(writes, [&](const Node* node) { return !only_adds_a_sum(*node); });
    if (writes.empty()) return;
    std::vector<Use> later(loop_.uses().begin(), loop_.uses().end());
    std::erase_if(later, [](Use use) { return !use.is_control(); });
    for (Node*& write : writes) write = sink_write(*write);
    Node* done = Builder(loop_.graph(), loop_.name()).after(writes);
    for (const Use use : later) {
      use.user->remove_control(&loop_);
      use.user->add_control(done);
    }
    prune(body_.body());
  }

  // Each device carries its own running total through the loop. Returns the write after the loop.
  Node* sink_write(Node& write) {
    Builder outer(loop_.graph(), loop_.name());
    const Node& handle = *write.input(0).node;
    const Node& sum = *write.input(1).node;
    const Value variable = loop_.graph().add_copy(handle, handle.name())->output();
    Node* before =
        outer.node("ReadVariableOp", {variable}, {{"dtype", attr::copy(handle.attr("dtype"))}});
    for (Node* earlier : loop_.controls()) before->add_control(earlier);
    const Value total = add_carried(outer.op("ZerosLike", {before->output()}));
    body_.add_result("next",
                     Builder(body_.body(), write.name()).op("AddV2", {total, sum.input(0)}));
    Node* summed = loop_.graph().add_copy(sum, sum.name());
    summed->add_input(loop_.output(loop_.num_outputs() - 1));
    body_.body().remove(&write);
    return outer.node(write.op(), {variable, summed->output()});
  }

  // Returns the body's argument. The caller adds the result.
  Value add_carried(Value initial) {
    const int place = num_carried(loop_);
    Node* arg = body_.add_arg("carried", initial.type());
    std::vector<Node*> args = body_.args();
    std::rotate(args.begin() + place, args.end() - 1, args.end());
    body_.set_args(std::move(args));
    std::vector<Value> operands(loop_.inputs().begin(), loop_.inputs().end());
    operands.insert(operands.begin() + place, initial);
    loop_.set_attr("T", attr::types(types_of(std::span(operands).first(place + 1))));
    loop_.set_inputs(operands);
    return arg->output();
  }

  Node& loop_;
  Function& body_;
  const LocalProgram& program_;
  const Mesh& mesh_;
  LoopEffects effects_;
};

void move_out_of_loops_in(Function& region, const LocalProgram& program, const Mesh& mesh) {
  for (Node* node : region.body().nodes()) {
    for (Function* inner : regions_of(*node)) move_out_of_loops_in(*inner, program, mesh);
    if (node->is(kLoopOp)) LoopExchanges(*node, program, mesh).run();
  }
}

}  // namespace

void move_exchanges_out_of_loops(LocalProgram& program, const Mesh& mesh) {
  for (const Entry& entry : program.entries) move_out_of_loops_in(*entry.function, program, mesh);
}

}  // namespace graphshard
