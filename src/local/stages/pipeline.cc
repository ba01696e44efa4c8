#include "local/stages/pipeline.h"

#include <map>
#include <set>

#include "ir/diagnostics.h"
#include "local/micro_batches/loops.h"
#include "local/region_builder.h"
#include "local/schedule.h"
#include "local/stages/lags.h"
#include "local/stages/region_stages.h"
#include "local/stages/task.h"
#include "local/sweep.h"

namespace graphshard {
namespace {

class Pipeliner {
 public:
  Pipeliner(Node& loop, LocalProgram& program, bool has_gpus)
      : loop_(loop),
        program_(program),
        has_gpus_(has_gpus),
        body_(*regions_of(loop)[0]),
        graph_(body_.body()) {}

  void run() {
    if (!find_members()) return;
    make_tasks();
    for (Node* node : members_) take_operands(*node);
    give_results();
    for (const Ring& ring : rings_) fill(ring);
    // A task's operands come from tasks before it in this order, or from the last iteration.
    for (auto& [key, own] : tasks_) finish(own);
    close_loop();
  }

 private:
  using Later = std::function<Value()>;
  struct OpenTask {
    Task task;
    std::set<std::string_view> kinds = {};
    std::vector<std::pair<int, Later>> late_operands = {};
    absl::flat_hash_map<Value, Value> inner = {};
  };
  // A value that later tasks of its stage take.
  struct Ring {
    Value value;
    std::map<int, OpenTask*> takers = {};  // By lag.
  };
  struct Carried {
    Value initial;
    Node* arg;
    Later next;
  };

  // A loop or a conditional that spans stages keeps them in step, so it leaves nothing to gain.
  bool find_members() {
    const auto is_at_hand = [&](Value input) {
      return !is_in_a_step(*input.node) || remade_.contains(input.node);
    };
    const Node* next_count = body_.results()[1]->input(0).node;
    std::set<int> stages;
    for (Node* node : region_order(body_)) {
      if (!is_in_a_step(*node) || node == next_count || node == body_.results()[0]->input(0).node)
        continue;
      if (devices_of(*node).axes.empty()) return false;
      stages.insert(devices_of(*node).place);
      if (node->has_attr(kRemadeAttr) && node->controls().empty() &&
          std::ranges::none_of(node->uses(), &Use::is_control) &&
          std::ranges::all_of(node->inputs(), is_at_hand)) {
        remade_.insert(node);
      } else {
        members_.push_back(node);
      }
    }
    if (stages.size() == 1) put_on_devices(loop_, devices_of_stage(program_.step, *stages.begin()));
    return stages.size() > 1 && !members_.empty();
  }

  OpenTask& task_for(DeviceSet devices, int lag) {
    const std::pair key(devices.place, lag);
    if (const auto found = tasks_.find(key); found != tasks_.end()) return found->second;
    return tasks_.emplace(key, OpenTask{Task(program_, graph_, devices, lag)}).first->second;
  }

  void make_tasks() {
    const Sweep sweep(body_);
    // Putting off a weight's gradient would keep what was recomputed for it.
    const std::vector<Lag> lags = find_lags(members_, program_, !program_.step.kept_share);
    for (Node* node : members_) {
      const Lag lag = lags[node->id()];
      OpenTask& own = *(task_of_[node] = &task_for(devices_of(*node), lag.iterations));
      if (has_contraction(*node))
        own.kinds.insert(lag.is_weight_gradient    ? "weight gradients"
                         : sweep.is_forward(*node) ? "forward"
                                                   : "backward");
    }
    for (Node* node : std::vector(members_)) relay_results(*node);
    for (Node* node : members_) task_of_.at(node)->task.work().body().take(std::array{node});
  }

  // A value goes to another stage once, to the first task there that needs it.
  void relay_results(Node& node) {
    for (const Value output : node.outputs()) {
      std::map<int, std::map<int, std::vector<Use>>> uses;  // By stage, and then by lag.
      for (const Use use : uses_of(output)) {
        const OpenTask* user = value_or(task_of_, use.user);
        if (user != nullptr && user->task.devices() != devices_of(node))
          uses[user->task.devices().place][user->task.lag()].push_back(use);
      }
      for (auto& [stage, by_lag] : uses) {
        if (by_lag.size() == 1) continue;
        OpenTask& first = tasks_.at({stage, by_lag.begin()->first});
        const Value relay = build_on(graph_, first.task.devices(), node,
                                     [&](Builder& b) { return b.op("Identity", {output}); });
        program_.give_shape(relay, output);
        task_of_[members_.emplace_back(relay.node)] = &first;
        for (const auto& [lag, own] : by_lag) {
          for (const Use use : own) use.redirect(relay);
        }
      }
    }
  }

  // A stage's tasks take turns, so only a control edge within one still has something to order.
  void take_operands(Node& node) {
    OpenTask& own = *task_of_.at(&node);
    for (int i = 0; i < node.num_inputs(); ++i) node.set_input(i, inner(node.input(i), own));
    for (const Use use : filtered(node.uses(), &Use::is_control)) {
      if (own.task.holds(*use.user)) continue;
      use.user->remove_control(&node);
      if (awaited_.insert(&node).second) own.task.work().add_control_result(&node);
    }
  }

  Value inner(Value value, OpenTask& own) {
    if (own.task.holds(*value.node)) return value;
    if (const Value known = value_or(own.inner, value)) return known;
    const Value made = make_inner(value, own);
    program_.give_shape(made, value);
    return own.inner[value] = made;
  }

  Value make_inner(Value value, OpenTask& own) {
    Node& source = *value.node;
    Task& task = own.task;
    if (OpenTask* maker = value_or(task_of_, &source))
      return maker->task.devices() == task.devices() ? from_ring(value, own)
                                                     : receive(value, maker->task, own);
    if (!is_rematerialized(source) && !source.attr(kRemadeAttr).boolean())
      return task.take(beside(value, task));
    Node* twin = add_twin(program_, source, task.work().body());
    for (const Value input : source.inputs()) twin->add_input(inner(input, own));
    return twin->output(value.index);
  }

  // The micro-batch that a task works on, which lies out of range while it idles.
  Value micro_batch(const Task& task) {
    Value& number = numbers_[&task];
    if (!number) {
      number = build_on(graph_, task.devices(), loop_, [&](Builder& b) {
        return b.op("Sub", {counter(), b.integer(task.lag(), DataType::kInt64)});
      });
    }
    return number;
  }
  Value counter() { return body_.args()[1]->output(); }

  // Sizes and slices are made beside the task and ahead of it, for an idle one too.
  Value beside(Value value, const Task& task) {
    if (value != counter() && !remade_.contains(value.node)) return value;
    if (const Value known = value_or(beside_, std::pair(value, &task))) return known;
    Value made;
    if (value == counter()) {
      const Value number = micro_batch(task);
      made = build_on(graph_, task.devices(), loop_, [&](Builder& b) {
        return b.op("Minimum", {b.op("Maximum", {number, b.integer(0, DataType::kInt64)}),
                                b.integer(count_ - 1, DataType::kInt64)});
      });
    } else {
      made = add_twin(program_, *value.node, graph_)->output(value.index);
      for (const Value input : value.node->inputs()) made.node->add_input(beside(input, task));
    }
    return beside_[{value, &task}] = made;
  }

  Node* carry(Value initial, DeviceSet devices, Later next) {
    Node* arg = body_.add_arg("carried", initial.type());
    set_devices(*arg, devices);
    carried_.push_back({initial, arg, std::move(next)});
    return arg;
  }

  template <typename Make>
  Value initial_value(DeviceSet devices, const Make& make) {
    return build_on(loop_.graph(), devices, loop_, make);
  }

  // The receiver carries it for as many iterations as it lags behind the sender.
  Value receive(Value value, Task& sender, OpenTask& own) {
    const int result = sender.give(value);
    Later sent = [&sender, result] { return sender.result(result); };
    for (int lag = sender.lag(); lag < own.task.lag(); ++lag) {
      const DeviceSet devices = own.task.devices();
      Node* arg =
          carry(initial_value(devices, [&](Builder& b) { return empty_tensor(b, value.type()); }),
                devices, sent);
      program_.give_shape(arg->output(), value);
      sent = [arg] { return arg->output(); };
    }
    return late_operand(own, value.type(), sent);
  }

  static Value late_operand(OpenTask& own, DataType type, Later value) {
    const int operand = own.task.add_operand(type);
    own.late_operands.emplace_back(operand, std::move(value));
    return own.task.arg(operand);
  }

  // `fill` puts the ring's element in the place of what this returns.
  Value from_ring(Value value, OpenTask& own) {
    if (value.type() == DataType::kResource && has_gpus_)
      fail_at(*value.node,
              "on GPUs, --pipeline cannot keep its stack or array for the backward pass");
    const auto [entry, is_new] = ring_numbers_.try_emplace(value, rings_.size());
    if (is_new) rings_.push_back({value});
    rings_[entry->second].takers[own.task.lag()] = &own;
    return Builder(own.task.work().body())
        .op("FakeParam", {}, {{"dtype", attr::type(value.type())}});
  }

  Value slot(OpenTask& own, int slots) {
    Value& inner_slot = slots_[{&own, slots}];
    if (inner_slot) return inner_slot;
    const Value number = beside(counter(), own.task);
    return inner_slot = own.task.take(build_on(graph_, own.task.devices(), loop_, [&](Builder& b) {
      return b.cast(b.op("FloorMod", {number, b.integer(slots, DataType::kInt64)}),
                    DataType::kInt32);
    }));
  }

  // The list goes through the stage's tasks in their order. The last empties the slot.
  void fill(const Ring& ring) {
    const Node& source = *ring.value.node;
    OpenTask& maker = *task_of_.at(&source);
    const DeviceSet devices = maker.task.devices();
    const DataType type = ring.value.type();
    OpenTask& last = *ring.takers.rbegin()->second;
    const int slots = std::min(last.task.lag() - maker.task.lag() + 1, count_);
    const auto store = [&](OpenTask& own, Value list, const auto& element) {
      const Value place = slot(own, slots);
      return build_on(own.task.work().body(), devices, source,
                      [&](Builder& b) { return put_in_list(b, list, place, element(b)); });
    };
    const size_t number = carried_.size();
    const Value before = maker.task.take(
        carry(initial_value(devices, [&](Builder& b) { return new_list(b, type, slots); }), devices,
              {})
            ->output());
    const Value filled = store(maker, before, [&](Builder&) { return ring.value; });
    filled.node->set_attr(kDelayAttr, attr::integer(slots - 1));
    const int result = maker.task.give(filled, before);
    for (const auto& [lag, own] : ring.takers) {
      const Value list = late_operand(*own, DataType::kVariant,
                                      [&maker, result] { return maker.task.result(result); });
      const Value place = slot(*own, slots);
      const Value element = build_on(own->task.work().body(), devices, source, [&](Builder& b) {
        return take_from_list(b, list, place, type);
      });
      program_.give_shape(element, ring.value);
      Node& stand_in = *own->inner.at(ring.value).node;
      stand_in.graph().replace_uses(stand_in.output(), element);
      remove_node(program_, stand_in);
      if (own != &last) continue;
      const int emptied = last.task.give(
          store(last, list, [&](Builder& b) { return empty_element(b, type); }), list);
      carried_[number].next = [&last, emptied] { return last.task.result(emptied); };
    }
  }

  // An accumulator, or a list for a later phase, passes through the task that adds to it.
  void give_results() {
    for (int i = 2; i < loop_.num_outputs(); ++i) {
      const Value next = body_.results()[i]->input(0);
      OpenTask& own = *task_of_.at(next.node);
      const int result = own.task.give(next, inner(body_.args()[i]->output(), own));
      next_values_.emplace_back([&own, result] { return own.task.result(result); });
    }
  }

  void finish(OpenTask& own) {
    Task& task = own.task;
    const DeviceSet devices = task.devices();
    for (const auto& [operand, value] : own.late_operands) task.set_operand(operand, value());
    Value& turn = turns_[devices.place];
    if (!turn) {
      const Value first =
          initial_value(devices, [](Builder& b) { return b.number(0, DataType::kFloat); });
      turn = carry(first, devices, [this, devices] { return turns_.at(devices.place); })->output();
      program_.shapes[turn] = {};
    }
    const Value number = micro_batch(task);
    const Value in_range = beside(counter(), task);
    const Value is_active = build_on(graph_, devices, loop_, [&](Builder& b) {
      return b.cast(b.op("Equal", {number, in_range}), DataType::kInt32);
    });
    Node* conditional = task.finish(is_active, turn, name_of(own));
    conditional->set_origin(loop_.origin());
    turn = conditional->output(conditional->num_outputs() - 1);
    if (!task.work().control_results().empty()) body_.add_control_result(conditional);
  }

  static std::string_view name_of(const OpenTask& own) {
    if (own.kinds.contains("forward"))
      return own.kinds.size() > 1 ? "forward and backward" : "forward";
    return !own.kinds.empty() ? *own.kinds.begin() : own.task.lag() == 0 ? "forward" : "backward";
  }

  void close_loop() {
    const int carried = loop_.num_outputs();
    for (int i = 2; i < carried; ++i) body_.results()[i]->set_input(0, next_values_[i - 2]());
    std::vector<Value> operands(loop_.inputs().begin(), loop_.inputs().end());
    std::vector<Node*> args = body_.args();
    for (const Carried& value : carried_) {
      set_devices(*body_.add_result("next", value.next()), devices_of(*value.arg));
      operands.push_back(value.initial);
    }
    std::rotate(args.begin() + carried, args.end() - std::ssize(carried_), args.end());
    std::rotate(operands.begin() + carried, operands.end() - std::ssize(carried_), operands.end());
    body_.set_args(std::move(args));
    loop_.set_inputs(operands);
    restate_types(loop_);
    int iterations = count_;
    for (const auto& [key, own] : tasks_)
      iterations = std::max(iterations, count_ + own.task.lag());
    body_.results()[0]->input(0).node->set_input(
        1, Builder(graph_, "micro_batch").integer(iterations, DataType::kInt64));
    program_.iterations[&loop_] = iterations;
    remove_unused(body_);
  }

  Node& loop_;
  LocalProgram& program_;
  bool has_gpus_;
  Function& body_;
  Graph& graph_;
  int count_ = static_cast<int>(loop_.attr(kMicroBatchesAttr).integer());
  std::vector<Node*> members_;
  absl::flat_hash_set<const Node*> remade_;
  absl::flat_hash_set<const Node*> awaited_;
  std::map<std::pair<int, int>, OpenTask> tasks_;  // By stage, and then by lag.
  absl::flat_hash_map<const Node*, OpenTask*> task_of_;
  absl::flat_hash_map<const Task*, Value> numbers_;
  absl::flat_hash_map<std::pair<Value, const Task*>, Value> beside_;
  absl::flat_hash_map<std::pair<const OpenTask*, int>, Value> slots_;
  std::vector<Ring> rings_;
  absl::flat_hash_map<Value, size_t> ring_numbers_;
  std::vector<Carried> carried_;    // Those that the loop gains.
  std::vector<Later> next_values_;  // Of those that it had, after the counter.
  std::map<int, Value> turns_;      // By stage.
};

}  // namespace

void pipeline_loops(LocalProgram& program, const Target& target) {
  if (!program.step.has_stages()) return;
  for (Function* region : regions_in(program)) {
    for (Node* node : region->body().nodes()) {
      if (node->has_attr(kMicroBatchesAttr) && !is_pipeline(*node))
        Pipeliner(*node, program, target.has_gpus).run();
    }
  }
}

// A write must not overtake a read of the iteration before. A pipeline has no writes, and keeps
// its own order. There, an iteration lasts on each stage until the last stage has sent its part.
int open_iterations(const Node& loop, const LocalProgram& program) {
  return is_pipeline(loop) ? program.step.num_stages(program.mesh) + 2 : 1;
}

}  // namespace graphshard
