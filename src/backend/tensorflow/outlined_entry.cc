#include "backend/tensorflow/outlined_entry.h"

#include "analysis/result_sets.h"

namespace graphshard {
namespace {

// For all devices together.
constexpr size_t kFewestOutlinedNodes = 4000;
// For more, the thread that first runs the call hands its instantiation to the pool that it belongs
// to, and waits. With one thread in that pool, it waits for ever.
constexpr int kMostOutlinedDevices = 8;

// One NoOp for each device that asks for it.
class DeviceJoints {
 public:
  DeviceJoints(Graph& graph, std::string_view name) : builder_(graph), name_(name) {}

  Node* on(std::string_view device) {
    Node*& joint = by_device_[device];
    if (joint == nullptr) joint = all_.emplace_back(builder_.on(device).named(name_, "NoOp", {}));
    return joint;
  }
  const std::vector<Node*>& all() const { return all_; }

 private:
  Builder builder_;
  std::string_view name_;
  absl::flat_hash_map<std::string_view, Node*> by_device_;
  std::vector<Node*> all_;
};

}  // namespace

bool is_worth_outlining(Function& entry, const std::vector<Step>& steps, const Target& target) {
  const bool is_plain = target.is_one_site() && target.host.starts_with("/device:") &&
                        target.num_devices() <= kMostOutlinedDevices && !target.has_gpus &&
                        !target.uses_xla && !target.uses_collective_ops;
  if (!is_plain || entry.body().size() * target.num_devices() < kFewestOutlinedNodes) return false;
  if (entry.control_results().empty() && entry.results().size() > 1) return false;
  const auto is_handle = [](const Node* end) {
    return end->attr("T").type() == DataType::kResource;
  };
  // What runs once may keep state that entries share.
  const auto is_joint = [](const Step& step) {
    return step.kind == Step::Kind::kJoint && !step.nodes[0]->has_attr(kBookkeepingAttr);
  };
  return !steps.empty() && std::ranges::none_of(steps, is_joint) && !has_separate_results(entry) &&
         std::ranges::none_of(entry.args(), is_handle) &&
         std::ranges::none_of(entry.results(), is_handle);
}

OutlinedEntry::OutlinedEntry(FunctionLibrary& library, const Target& target,
                             std::vector<Value> inputs)
    : library_(library),
      target_(target),
      inputs_(std::move(inputs)),
      function_(*library.output().add_function("graphshard_entry")) {
  for (const Value input : inputs_) add_input(function_, input.type());
}

std::vector<Value> OutlinedEntry::args() const {
  return mapped(function_.args(), [](Node* arg) { return arg->output(); });
}

// In search of reference variables, TensorFlow instantiates each call's function four times, which
// is a third of the first step. It passes over nodes that lie between two which it has found to
// have to do with such a variable. So each device starts with a node that names a function with
// one, which never runs, and ends with a node that waits for its calls.
void OutlinedEntry::mark_starts() {
  const Function& marker = library_.shared("reference", "reference", [](Function& f) {
    Builder(f.body()).node(
        "TemporaryVariable", {},
        {{"dtype", attr::type(DataType::kFloat)}, {"shape", attr::shape(StaticShape::of({}))}});
  });
  DeviceJoints starts(body(), "start");
  const auto is_arg = [](Value input) { return is_function_arg(*input.node); };
  for (Node* node : body().nodes()) {
    const auto is_elsewhere = [&](const Node* other) { return other->device() != node->device(); };
    if (!node->device().empty() && std::ranges::all_of(node->controls(), is_elsewhere) &&
        std::ranges::all_of(node->inputs(), is_arg))
      node->add_control(starts.on(node->device()));
  }
  for (Node* start : starts.all()) start->set_attr("_reference", attr::function({marker.name()}));
}

// An input that nothing reads need not be fed.
std::vector<Value> OutlinedEntry::keep_used_inputs() {
  std::vector<Node*> args;
  std::vector<Value> used;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (function_.args()[i]->uses().empty()) continue;
    args.push_back(function_.args()[i]);
    used.push_back(inputs_[i]);
  }
  function_.set_args(std::move(args));
  return used;
}

void OutlinedEntry::close(EmittedEntry& emitted) {
  for (const Value result : emitted.results) add_output(function_, result);
  mark_starts();
  DeviceJoints ends(body(), "end");
  if (!emitted.effects.empty()) {
    for (Node* effect : emitted.effects[0]) ends.on(effect->device())->add_control(effect);
  }
  for (Node* end : ends.all()) function_.add_control_result(end);
  const std::vector<Value> inputs = keep_used_inputs();
  function_.set_attr("_noinline", attr::boolean(true));
  note_statefulness(function_);

  Builder top(library_.output().graph(), "graphshard/device", target_.host);
  Node* call = top.named("graphshard/entry", function_.name(), inputs);
  make_partitioned(*call, function_, /*allow_soft_placement=*/true);
  skip_shape_inference(*call);
  // The function cannot know the caller's placement policy: these nodes are held to it instead.
  for (const std::string& device : target_.devices) call->add_control(top.on(device).after({}));
  emitted.results = call->outputs();
  emitted.effects.assign(emitted.effects.size(), {call});
}

}  // namespace graphshard
