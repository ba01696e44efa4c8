#include "backend/tensorflow/function_library.h"

#include <cctype>

#include "analysis/compiled.h"
#include "backend/tensorflow/compiled_groups.h"
#include "ir/call_graph.h"
#include "ir/device_name.h"
#include "local/host_work.h"
#include "local/program.h"
#include "local/recompute/recompute.h"
#include "ops/kernels.h"
#include "ops/traits.h"
#include "passes/rewriting.h"
#include "support/wire.h"

namespace graphshard {
namespace {

constexpr std::string_view kNamePrefix = "graphshard_";
constexpr int kMostDevicesWithLongNames = 8;

// A ConfigProto that keeps Grappler from going over the function again for each device.
std::string without_optimizer(bool allow_soft_placement) {
  const std::string rewrite_options = WireWriter().integer(19, 1).take();
  WireWriter config;
  if (allow_soft_placement) config.integer(7, 1);
  return config.bytes(10, WireWriter().bytes(10, rewrite_options).view()).take();
}

std::string_view partitioned_op(Function& function) {
  return function.is_stateful() ? "StatefulPartitionedCall" : "PartitionedCall";
}

// TensorFlow compiles what it can of the marked nodes, and runs the rest as ever. XLA would draw
// other random numbers, and needs lists of fixed size. A Slice gets its bounds computed on CPU:0,
// which breaks a cluster on any other CPU. An index out of range must stay an error. Within
// one cluster, XLA would merge the copies that a gate holds back with their originals.
bool suits_xla(const Node& node) {
  const bool uses_variable = node.num_inputs() > 0 && node.input(0).node->is("VarHandleOp");
  const std::string_view op = node.op();
  for (const std::string_view checked : {"Gather", "Scatter", "Segment", "Sparse"}) {
    if (op.find(checked) != std::string_view::npos) return false;
  }
  return (!node.is_stateful() || uses_variable) && !has_regions(node) &&
         !node.has_attr(kOnHostAttr) && !node.has_attr(kOnceAttr) && op != "Slice" &&
         !has_trait(node, kTensorList) && !op.starts_with("Stateless") && !node.has_attr(kGateAttr);
}

// XLA's bridge folds what follows from constants alone, and leaves the result on CPU:0. That too
// breaks a cluster on any other CPU.
void unmark_foldable_nodes(Function& function) {
  absl::flat_hash_set<const Node*> foldable;
  for (Node* node : topological_order(function.body())) {
    const auto is_known = [&](Value input) { return foldable.contains(input.node); };
    if (node->is_stateful() || is_interface(*node) ||
        !std::ranges::all_of(node->inputs(), is_known))
      continue;
    foldable.insert(node);
    if (!node->inputs().empty()) node->remove_attr(kMayCompileAttr);
  }
}

// For the nodes that the emitter makes itself.
void move_rest_to_host(Function& function, const std::string& host) {
  for (Node* node : function.body().nodes()) {
    if (!is_interface(*node) && !has_kernel(*node, "GPU")) node->set_device(host);
  }
}

// Without the calls that it was inlined through, which say nothing.
std::string_view short_name(std::string_view name) {
  while (name.starts_with("StatefulPartitionedCall") || name.starts_with("PartitionedCall")) {
    const size_t rest = name.find('/') + 1;
    if (rest == 0 || rest == name.size() || std::isalnum(static_cast<uint8_t>(name[rest])) == 0)
      break;
    name.remove_prefix(rest);
  }
  return name;
}

}  // namespace

bool is_emitted_function(Function& function) {
  return function.name().starts_with(kNamePrefix) && !function.attr(kMustCompileAttr).boolean();
}

Value add_input(Function& function, DataType type) {
  return function.add_arg("x" + std::to_string(function.args().size()), type)->output();
}

void add_output(Function& function, Value value) {
  function.add_result("y" + std::to_string(function.results().size()), value);
}

void skip_shape_inference(Node& call) {
  static const EncodedAttr kTrue = attr::boolean(true);
  call.set_attr("_disable_call_shape_inference", kTrue.view());
}

void let_shapes_change(Node& loop) {
  loop.set_attr("output_shapes", attr::shapes(std::vector<StaticShape>(loop.num_inputs())));
}

void note_statefulness(Function& function) {
  const std::vector<Node*> nodes = function.body().nodes();
  function.set_stateful(std::any_of(nodes.begin(), nodes.end(), [](const Node* node) {
    return !is_function_arg(*node) && !is_function_result(*node) && node->is_stateful();
  }));
}

void make_partitioned(Node& call, Function& function, bool allow_soft_placement) {
  std::vector<DataType> results;
  for (const ArgSignature& result : function.signature().outputs) results.push_back(result.type);
  call.set_op(partitioned_op(function));
  call.set_attr("f", attr::function({function.name()}));
  call.set_attr("Tout", attr::types(results));
  call.set_attr("config_proto", attr::string(without_optimizer(allow_soft_placement)));
  infer_attrs_from_inputs(call);
}

Function& FunctionLibrary::add(std::string_view name, const std::function<void(Function&)>& fill) {
  Function& function = *output_.add_function(fmt::format("{}{}", kNamePrefix, name));
  fill(function);
  if (target_.uses_xla && !target_.has_gpus) unmark_foldable_nodes(function);
  compile_marked_nodes(function, *this);
  if (target_.has_gpus && !function.attr(kMustCompileAttr).boolean())
    move_rest_to_host(function, target_.host);
  function.set_attr("_noinline", attr::boolean(true));
  note_statefulness(function);
  return function;
}

Function& FunctionLibrary::shared(const std::string& key, std::string_view name,
                                  const std::function<void(Function&)>& fill) {
  if (const auto found = shared_.find(key); found != shared_.end()) return *found->second;
  Function& function = add(name, fill);
  shared_[key] = &function;
  return function;
}

Function& FunctionLibrary::first_argument(const std::vector<DataType>& types) {
  Function& condition =
      shared("condition " + attr::types(types).bytes, "condition", [&](Function& f) {
        for (const DataType type : types) f.add_arg("carried", type);
        f.add_result("go_on", Builder(f.body()).op("Identity", {f.args()[0]->output()}));
      });
  condition.remove_attr("_noinline");
  return condition;
}

// A user's variable may be on another device. If its handle were a constant of the loop, a read
// that Grappler finds unused would leave a control edge that is sent once and awaited in each
// iteration.
Value FunctionLibrary::pass_through(Value value) const {
  if (!is_embedded_ || value.type() != DataType::kResource || !is_function_arg(*value.node))
    return value;
  return Builder(value.node->graph()).op("Identity", {value});
}

Node* FunctionLibrary::call(Builder& builder, Function& function,
                            const std::vector<Value>& inputs) {
  // A call by name starts sooner, but all of its function must run on the one device. It cannot
  // stand in another function that is called by name: tf.saved_model.load would not find it.
  Graph& graph = builder.graph();
  // For many GPUs, names would be half of the file, and attrs much of the compiler's memory.
  const bool is_large =
      target_.has_gpus && !is_embedded_ && target_.num_devices() > kMostDevicesWithLongNames;
  const std::string name = fmt::format("c{}", graph.id_limit());
  if (const Node* first = is_large ? value_or(first_calls_, &function) : nullptr) {
    Node* copy = graph.add_copy(*first, name);
    copy->set_device(builder.device());
    copy->set_inputs(inputs);
    return copy;
  }
  Node* made = graph.function() == nullptr && !is_large
                   ? builder.node(function.name(), inputs)
                   : builder.named(name, function.name(), inputs);
  if (is_large) first_calls_[&function] = made;
  if (!is_embedded_) skip_shape_inference(*made);
  if (!is_embedded_ && !target_.has_gpus && !target_.uses_xla &&
      !with_best_kernels_.contains(&function))
    return made;
  make_partitioned(*made, function, /*allow_soft_placement=*/false);
  // For GPUs, `keep_on_hosts` picks the version, once it has settled what runs on the host.
  Function& version =
      target_.has_gpus ? function : placement_.version_for(function, made->device());
  made->set_attr("f", attr::function({version.name()}));
  // Or its error would reach the caller as that of a cancelled Recv. A GPU's function has sends of
  // its own, which two calls of it must not mix up.
  if (!target_.has_gpus) version.set_attr("shared_rendezvous", attr::boolean(true));
  // This call has a step container of its own, and a TensorArray would end with it.
  if (placement_.contents_of(function).step_resources) {
    version.remove_attr("_noinline");
    made->set_attr("_lower_as_multi_device_function", attr::boolean(true));
  }
  return made;
}

// TensorFlow's placer prefers a GPU to the CPU, for a node whose device is open. In a loop, such a
// node would get the loop's device; in a function of its own, it has the call's if it can.
void FunctionLibrary::allow_cpu_kernel(Node& node) {
  // A resource must be in the same place in every entry.
  if (takes_handle(node) || is_one_of(DataType::kResource, node.output_types())) return;
  if (node.graph().function() == nullptr) {
    DeviceName device = DeviceName::parse(node.device()).value_or(DeviceName());
    if (device.id == 0)
      node.set_device(DeviceName{device.job, device.replica, device.task}.to_string());
    return;
  }
  Function& function = add("custom_op", [&](Function& f) {
    Node* inner = f.body().add_copy(node, "op");
    inner->set_device("");
    for (const Value input : node.inputs()) inner->add_input(add_input(f, input.type()));
    for (const Value output : inner->outputs()) add_output(f, output);
    f.add_control_result(inner);
  });
  remove_all_attrs(node);
  make_partitioned(node, function, /*allow_soft_placement=*/false);
}

void FunctionLibrary::place(Node& copy, int device) const {
  if (copy.device().empty()) return copy.set_device(target_.devices[device]);
  placement_.localize(copy, device);
}

Node* FunctionLibrary::copy(Node& node, Graph& into) {
  Node* made = into.add_copy(node, short_name(node.name()));
  for (const Attr& attr : node.attrs()) {
    // `verify` reads those that say what a random op draws.
    const bool is_kept = attr.key == "_kernel" || attr.key == kGivesSizesAttr ||
                         attr.key.starts_with("_draws_") ||
                         (is_embedded_ && attr.key == "_output_shapes");
    if (attr.key.starts_with('_') && !is_kept) made->remove_attr(attr.key);
  }
  if (node.has_attr(kOnHostAttr)) made->set_device(target_.host);
  // Grappler would remove it, and XLA's clusters would then have no reason to end there.
  if (node.has_attr(kGateAttr)) made->set_attr(kPinnedAttr, attr::boolean(true));
  if (target_.uses_xla && suits_xla(node)) made->set_attr("_XlaCompile", attr::boolean(true));
  if (!node.may_name_functions() || has_regions(node)) return made;
  copy_functions_named_by(node, output_);
  if (Function* callee = is_embedded_ ? called_function(node) : nullptr;
      callee != nullptr && callee->attr(kMustCompileAttr).boolean())
    made->set_attr(kMustCompileAttr, attr::boolean(true));
  return made;
}

}  // namespace graphshard
