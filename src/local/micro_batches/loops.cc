#include "local/micro_batches/loops.h"

#include <limits>

#include "ir/diagnostics.h"
#include "local/host_work.h"
#include "local/micro_batches/crossings.h"
#include "local/micro_batches/time_axis.h"
#include "local/region_builder.h"
#include "local/replication.h"
#include "local/schedule.h"
#include "local/shapes.h"

namespace graphshard {
namespace {

// A scalar that leaves any tensor as it is.
Value neutral(Builder& b, Reduction reduction, DataType type) {
  if (reduction != Reduction::kMin && reduction != Reduction::kMax) {
    // Only -0 leaves -0 as it is.
    const double zero = is_floating(type) ? -0.0 : 0.0;
    return b.number(reduction == Reduction::kMul || reduction == Reduction::kAll ? 1 : zero, type);
  }
  const bool wants_max = reduction == Reduction::kMax;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (!is_integer(type)) return b.number(wants_max ? -kInfinity : kInfinity, type);
  if (type_name(type).starts_with('u')) {
    return wants_max ? b.integer(0, type) : b.cast(b.integer(-1, DataType::kInt64), type);
  }
  const int64_t highest = INT64_MAX >> (64 - 8 * byte_size(type));
  return b.integer(wants_max ? -highest - 1 : highest, type);
}

std::string_view op_of(Reduction reduction) {
  constexpr std::array<std::string_view, 7> kOps = {"",        "AddV2",      "Mul",      "Minimum",
                                                    "Maximum", "LogicalAnd", "LogicalOr"};
  return kOps.at(static_cast<size_t>(reduction));
}

// A list is joined along its elements' first dimension, so `dimension` trades places with that.
Value with_first(Builder& b, Value tensor, int64_t dimension) {
  if (dimension == 0) return tensor;
  std::vector<int64_t> leading(dimension + 1);
  std::iota(leading.begin(), leading.end(), 0);
  std::swap(leading.front(), leading.back());
  const Value rest =
      b.op("Range", {b.integer(dimension + 1), b.op("Rank", {tensor}), b.integer(1)});
  return b.op("Transpose", {tensor, b.op("ConcatV2", {b.integers(leading), rest, b.integer(0)})});
}

// Of each value that a later phase takes, the list that its own phase has left.
using KeptLists = absl::flat_hash_map<Value, Value>;

class LoopBuilder {
 public:
  LoopBuilder(LocalProgram& program, const Target& target, const TimeFlow& flow, Function& region,
              const absl::flat_hash_map<const Node*, Phases::Remake>& remakes, KeptLists& kept)
      : program_(program),
        target_(target),
        flow_(flow),
        outer_(region.body()),
        remakes_(remakes),
        kept_(kept) {
    body_.body().stop_listing_names();
  }

  // `is_repeated` says whether a node is in any phase.
  Node* run(const std::vector<Node*>& members,
            const std::function<bool(const Node&)>& is_repeated) {
    Builder outside(outer_, "graphshard/micro_batches");
    Builder inside(body_.body(), "micro_batch");
    carry(outside.number(1, DataType::kBool), {});
    counter_ = carry(outside.integer(0, DataType::kInt64), {});
    program_.shapes[counter_] = {};
    carried_[1].next = inside.op("AddV2", {counter_, inside.integer(1, DataType::kInt64)});
    carried_[0].next =
        inside.op("Less", {carried_[1].next, inside.integer(count_, DataType::kInt64)});
    body_.body().take(members);
    for (Node* node : members) take_operands(*node);
    for (Node* node : members)
      flow_.is_sink(*node) ? accumulate(*node) : give_results(*node, is_repeated);
    Node* loop = make_loop(*members.back());
    for (const auto& finish : endings_) finish(*loop);
    remove_unused(body_);
    return loop;
  }

 private:
  struct Carried {
    Value initial;
    Node* arg;
    Value next = {};
  };

  bool is_inside(const Node& node) const { return &node.graph() == &body_.body(); }

  Node* add_arg(Value outer, DeviceSet devices) {
    Node* arg = body_.add_arg("outer", outer.type());
    set_devices(*arg, devices);
    program_.give_shape(arg->output(), outer);
    return arg;
  }

  Value carry(Value initial, DeviceSet devices) {
    return carried_.emplace_back(Carried{initial, add_arg(initial, devices)}).arg->output();
  }

  Value slot(DeviceSet devices) {
    Value& own = slots_[{devices.axes.key(), devices.place}];
    if (own) return own;
    own = build_on(body_.body(), devices, *counter_.node,
                   [&](Builder& b) { return b.cast(counter_, DataType::kInt32); });
    own.node->set_attr(kRemadeAttr, attr::boolean(false));
    return own;
  }

  void take_operands(Node& node) {
    for (int i = 0; i < node.num_inputs(); ++i) {
      if (!is_inside(*node.input(i).node))
        node.set_input(i, inner(node.input(i), devices_taking(node, i)));
    }
    for (Node* earlier : filtered(node.controls(), [&](const Node* n) { return !is_inside(*n); })) {
      node.remove_control(earlier);
      awaited_.push_back(earlier);
    }
  }

  Value inner(Value outer, DeviceSet devices) {
    const std::tuple key(outer, devices.axes.key(), devices.place);
    if (const Value known = value_or(inner_, key)) return known;
    const Value made = make_inner(outer, devices);
    return inner_[key] = made;
  }

  Value make_inner(Value outer, DeviceSet devices) {
    Node& source = *outer.node;
    if (const Value list = value_or(kept_, outer)) {
      const DeviceSet holders = devices_holding(list);
      const Value own_list = inner(list, holders);
      const Value own_slot = slot(holders);
      const Value element = build_on(body_.body(), holders, source, [&](Builder& b) {
        return take_from_list(b, own_list, own_slot, outer.type());
      });
      program_.give_shape(element, outer);
      if (holders == devices) element.node->set_attr(kRemadeAttr, attr::boolean(false));
      return element;
    }
    if (is_along_time(source, program_.mesh)) return counter_;
    const Phases::Remake remake = value_or(remakes_, &source);
    if (remake == Phases::Remake::kNo && !is_rematerialized(source)) {
      invariants_.push_back({outer, add_arg(outer, devices)});
      return invariants_.back().arg->output();
    }
    Node* twin = add_twin(program_, source, body_.body());
    if (remake == Phases::Remake::kNo) return twin->output();
    set_devices(*twin, devices);
    twin->set_attr(kRemadeAttr, attr::boolean(remake == Phases::Remake::kWeight));
    for (const Value input : source.inputs()) twin->add_input(inner(input, devices));
    return twin->output(outer.index);
  }

  // Returns the number of the loop's result that has each micro-batch's value.
  int collect(Value value, const Node& purpose, DeviceSet devices) {
    if (value.type() == DataType::kResource && target_.has_gpus) {
      fail_at(purpose,
              "on GPUs its stack or array cannot be kept for each of --micro-batches until a later "
              "op has the whole batch");
    }
    const Value list =
        carry(build_on(outer_, devices, purpose,
                       [&](Builder& b) { return new_list(b, value.type(), count_); }),
              devices);
    const Value own_slot = slot(devices);
    carried_.back().next = build_on(body_.body(), devices, purpose, [&](Builder& b) {
      return put_in_list(b, list, own_slot, value);
    });
    return static_cast<int>(carried_.size()) - 1;
  }

  // Terms of 16 bits are summed in 32, as a product's kernel sums those of the whole batch.
  int add_up(Node& sum, DeviceSet devices) {
    const Value term = sum.input(0);
    const Reduction reduction = reduction_of(sum);
    const DataType type =
        is_floating(term.type()) && byte_size(term.type()) == 2 ? DataType::kFloat : term.type();
    const Value total = carry(
        build_on(outer_, devices, sum, [&](Builder& b) { return neutral(b, reduction, type); }),
        devices);
    carried_.back().next = build_on(body_.body(), devices, sum, [&](Builder& b) {
      const Value wide = b.cast(term, type);
      program_.give_shape(wide, term);
      return b.op(op_of(reduction), {wide, total});
    });
    for (const Value same : {total, carried_.back().next}) program_.give_shape(same, term);
    return static_cast<int>(carried_.size()) - 1;
  }

  void accumulate(Node& sink) {
    const DeviceSet devices = devices_of(sink);
    const int64_t dimension = sink.attr("dimension").integer();
    const Value piece = build_on(body_.body(), devices, sink, [&](Builder& b) {
      const Value own = sink.input(0);
      // Transpose has no kernel for quantized types.
      const bool is_plain = can_be_listed(own.type()) && !type_name(own.type()).starts_with('q');
      const bool as_bytes = sink.is(kAllGatherOp) && !is_plain;
      return with_first(b, as_bytes ? b.bitcast(own, DataType::kUint8) : own, dimension);
    });
    const int result =
        sink.is(kAllReduceOp) ? add_up(sink, devices) : collect(piece, sink, devices);
    endings_.emplace_back(
        [this, &sink, devices, dimension, result, listed = piece.type()](Node& loop) {
          const DataType type = sink.output().type();
          if (sink.is(kAllReduceOp)) program_.give_shape(loop.output(result), sink.input(0));
          const Value whole = build_on(outer_, devices, sink, [&](Builder& b) {
            if (!sink.is(kAllGatherOp)) return b.cast(loop.output(result), type);
            const Value joined =
                b.op("TensorListConcatV2",
                     {loop.output(result), b.integer(-1), b.integers({}, DataType::kInt64)},
                     {{"element_dtype", attr::type(listed)}});
            const Value ordered = with_first(b, joined, dimension);
            return listed == type ? ordered : b.bitcast(ordered, type);
          });
          program_.give_shape(whole, sink.output());
          for (const Use use : uses_of(sink.output())) use.redirect(whole);
          remove_node(program_, sink);
        });
  }

  // What is the same for all micro-batches is handed out as the first one has it.
  void give_results(Node& node, const std::function<bool(const Node&)>& is_repeated) {
    for (const Value output : node.outputs()) {
      const std::vector<Use> uses =
          filtered(uses_of(output), [&](Use use) { return !is_inside(*use.user); });
      if (uses.empty()) continue;
      const DeviceSet devices = devices_holding(output);
      const int result = collect(output, node, devices);
      endings_.emplace_back([this, output, uses, devices, result, &is_repeated](Node& loop) {
        if (flow_.differs_in_time(output)) {
          expect(std::ranges::all_of(uses, [&](Use use) { return is_repeated(*use.user); }),
                 "only a phase to take a micro-batch's value");
          kept_[output] = loop.output(result);
          return;
        }
        const Value first = build_on(outer_, devices, *output.node, [&](Builder& b) {
          return take_from_list(b, loop.output(result), b.integer(0), output.type());
        });
        program_.give_shape(first, output);
        for (const Use use : uses) use.redirect(first);
      });
    }
    const std::vector<Use> waiting =
        filtered(node.uses(), [&](Use use) { return use.is_control() && !is_inside(*use.user); });
    if (waiting.empty()) return;
    body_.add_control_result(&node);
    for (const Use use : waiting) {
      use.user->remove_control(&node);
      endings_.emplace_back([user = use.user](Node& loop) { user->add_control(&loop); });
    }
  }

  Node* make_loop(const Node& purpose) {
    std::vector<Node*> args;
    Node* loop = outer_.add("graphshard/micro_batches", kLoopOp);
    for (const Carried& value : carried_)
      set_devices(*body_.add_result("next", value.next), devices_of(*value.arg));
    for (const std::vector<Carried>* values : {&carried_, &invariants_}) {
      for (const Carried& value : *values) {
        args.push_back(value.arg);
        loop->add_input(value.initial);
      }
    }
    body_.set_args(args);
    for (Node* earlier : awaited_) loop->add_control(earlier);
    loop->set_origin(purpose.origin());
    loop->set_attr("body", attr::function({body_.name()}));
    loop->set_attr(kMicroBatchesAttr, attr::integer(count_));
    restate_types(*loop);
    program_.iterations[loop] = count_;
    return loop;
  }

  LocalProgram& program_;
  const Target& target_;
  const TimeFlow& flow_;
  Graph& outer_;
  const absl::flat_hash_map<const Node*, Phases::Remake>& remakes_;
  KeptLists& kept_;
  int count_ = program_.mesh.num_shards(program_.mesh.time_axis());
  Function& body_ = *program_.module->add_function("micro_batch");
  Value counter_;
  std::vector<Carried> carried_;
  std::vector<Carried> invariants_;
  std::vector<Node*> awaited_;
  absl::flat_hash_map<std::tuple<Value, uint32_t, int>, Value> inner_;
  absl::flat_hash_map<std::pair<uint32_t, int>, Value> slots_;
  // What is left to do once the loop's results exist.
  std::vector<std::function<void(Node&)>> endings_;
};

void make_loops(Function& region, int entry, TimeFlow& flow, LocalProgram& program,
                const Target& target) {
  remove_unused(region);
  Phases phases(region, program, flow);
  settle_crossings(phases, flow, program, entry);
  // A node's id changes as it moves into its loop.
  absl::flat_hash_map<const Node*, Phases::Remake> remakes;
  absl::flat_hash_set<const Node*> repeated;
  for (const Node* node : region.body().nodes()) {
    if (phases.remake_of(*node) != Phases::Remake::kNo) remakes[node] = phases.remake_of(*node);
    if (phases.phase_of(*node) != Phases::kNone) repeated.insert(node);
  }
  std::vector<int64_t> epochs;
  for (int phase = 0; phase < std::ssize(phases.members()); ++phase)
    epochs.push_back(phases.epoch(phase));
  KeptLists kept;
  for (size_t phase = 0; phase < epochs.size(); ++phase) {
    Node* loop = LoopBuilder(program, target, flow, region, remakes, kept)
                     .run(phases.members()[phase],
                          [&](const Node& node) { return repeated.contains(&node); });
    if (epochs[phase] > 0) loop->set_attr(kEpochAttr, attr::integer(epochs[phase]));
    // Each micro-batch of a large input goes only to the device that has use for it.
    if (!target.is_one_site() && target.num_devices() > 1 &&
        is_one_of(&region, mapped(program.entries, &Entry::function)))
      stream_inputs(*loop);
  }
  remove_unused(region);
}

}  // namespace

void loop_over_micro_batches(LocalProgram& program, const Target& target) {
  if (program.mesh.time_axis().empty()) return;
  infer_local_shapes(program);
  TimeFlow flow(program);
  int entry = -1;
  for (Function* region : flow.regions()) {
    const auto own = std::ranges::find(program.entries, region, &Entry::function);
    if (own != program.entries.end()) entry = static_cast<int>(own - program.entries.begin());
    make_loops(*region, entry, flow, program, target);
  }
  program.mesh = program.mesh.without_time_axis();
}

}  // namespace graphshard
