#include "local/host_work.h"

#include "ir/traversal.h"
#include "local/devices.h"
#include "ops/kernels.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

using NodeSet = absl::flat_hash_set<const Node*>;

bool is_small_number(const Node& node) { return is_rematerialized(node) && !names_variable(node); }

bool is_counting_type(DataType type) {
  return type == DataType::kInt32 || type == DataType::kInt64 || type == DataType::kBool;
}

void mark(Node& node, std::string_view key) { node.set_attr(key, attr::boolean(true)); }

template <typename Test>
bool has_tensor(const Node& node, const Test& test) {
  return std::ranges::any_of(node.inputs(), test, &Value::type) ||
         std::ranges::any_of(node.output_types(), test);
}

bool has_tensor_of(const Node& node, DataType type) {
  return has_tensor(node, [&](DataType own) { return own == type; });
}

// TensorFlow gives each op of a call's function the call's device.
bool can_run_on_gpu(Node& node) {
  if (!has_kernel(node, "GPU")) return false;
  if (!node.may_name_functions() || called_function(node) == nullptr) return true;
  const std::vector<Function*> callees = reachable_functions(std::array{&node});
  return std::ranges::all_of(callees, [](Function* callee) {
    return std::ranges::all_of(callee->body().nodes(), [](const Node* inner) {
      return is_interface(*inner) || has_kernel(*inner, "GPU");
    });
  });
}

// Of an op that runs once and has a kernel for GPUs.
bool gains_from_gpu(const Node& node) {
  if (node.has_attr(kBookkeepingAttr) || has_tensor_of(node, DataType::kVariant)) return false;
  // The ops of its function are placed one by one.
  if (node.may_name_functions() && !functions_named_by(node).empty()) return true;
  const auto needs_host = [](DataType type) { return type == DataType::kString || is_ref(type); };
  if (has_tensor(node, needs_host)) return false;
  if (find_tensorflow_op(node.op()) == nullptr || !has_kernel(node, "CPU")) return true;
  // Of TensorFlow's own resources, only variables have much use for a GPU.
  if (is_one_of(DataType::kResource, node.output_types())) return names_variable(node);
  return declared_effect(node) == Effect::kDrawsOnce ||
         has_tensor(node, [](DataType type) { return !is_counting_type(type); });
}

bool needs_host(Node& node) {
  if (has_regions(node)) return false;
  if (!can_run_on_gpu(node)) return true;
  if (node.has_attr(kOnceAttr)) return node.has_attr(kOnHostAttr) || !gains_from_gpu(node);
  // What a variable or a stack holds of variants may be strings.
  return takes_handle(node) && !node.has_attr(kStandaloneAttr) && !node.may_name_functions() &&
         has_tensor_of(node, DataType::kVariant);
}

// An op runs where its resources are, so what shares one moves together.
class ResourceUsers {
 public:
  void add(Node& node) {
    if (has_trait(node, kStepResource)) link(node, named(""));
    if (names_variable(node)) link(node, named(name_of(node)));
    if (has_regions(node)) return link_through_regions(node);
    const bool runs_once = node.has_attr(kOnceAttr);
    // Each entry has its own node for a resource, and only that op's kernel knows which are one.
    if (runs_once && !names_variable(node) && !takes_handle(node) &&
        is_one_of(DataType::kResource, node.output_types()))
      link(node, named(std::string(node.op())));
    for (const Value input : node.inputs()) {
      if (input.type() == DataType::kResource && (runs_once || names_variable(*input.node)))
        link(node, key_of(input));
    }
  }

  void move_to_host(const std::vector<Node*>& nodes) {
    std::vector<Key> pending = mapped(nodes, [](Node* node) { return Key(node, kItself); });
    absl::flat_hash_set<Key> seen(pending.begin(), pending.end());
    while (!pending.empty()) {
      const Key key = pending.back();
      pending.pop_back();
      if (key.first != nullptr && key.second == kItself) mark(*key.first, kOnHostAttr);
      for (const Key& other : links_[key]) {
        if (seen.insert(other).second) pending.push_back(other);
      }
    }
  }

 private:
  // A node itself, a handle that enters or leaves a region, or without a node a resource's name.
  using Key = std::pair<Node*, int>;
  static constexpr int kItself = -1;

  static std::string name_of(const Node& handle) {
    return fmt::format("{}/{}", handle.attr("container").string(),
                       handle.attr("shared_name").string());
  }

  static Key key_of(Value handle) {
    const bool is_passed = is_function_arg(*handle.node) || has_regions(*handle.node);
    return {handle.node, is_passed ? handle.index : kItself};
  }

  Key named(const std::string& name) {
    return {nullptr, names_.try_emplace(name, names_.size()).first->second};
  }

  void link(Key a, Key b) {
    links_[a].push_back(b);
    links_[b].push_back(a);
  }
  void link(Node& node, Key resource) { link({&node, kItself}, resource); }

  void link_through_regions(Node& owner) {
    const auto link_handles = [&](Value a, Value b) {
      if (a.type() == DataType::kResource) link(key_of(a), key_of(b));
    };
    for (Function* region : regions_of(owner)) {
      for (size_t i = 0; i < region->args().size(); ++i)
        link_handles(region->args()[i]->output(), owner.input(operand_for_arg(owner, i)));
      for (int i = 0; i < owner.num_outputs(); ++i)
        link_handles(owner.output(i), region->results()[i]->input(0));
      for (int i = 0; i < num_carried(owner); ++i) link_handles(owner.output(i), owner.input(i));
    }
  }

  absl::flat_hash_map<std::string, int> names_;
  absl::flat_hash_map<Key, std::vector<Key>> links_;
};

// Such a count or flag often decides a loop, though it comes from data.
bool gives_host_scalar(Node& node, const LocalProgram& program) {
  if (node.num_outputs() != 1 || has_regions(node) || !is_in_a_step(node)) return false;
  const DataType type = node.output().type();
  const auto shape = program.shapes.find(node.output());
  return is_counting_type(type) && shape != program.shapes.end() && shape->second.empty() &&
         (node.has_attr(kOnHostAttr) ||
          (type == DataType::kInt32 && gpu_works_in_host_memory(node)));
}

// The sizes of a collective's pieces are worked out from a Range, which elsewhere may be long.
void mark_ranges_of_pieces(const Node& collective) {
  std::vector<Node*> sizes = mapped(collective.inputs().subspan(1), &Value::node);
  reached_from(std::move(sizes), [](Node& node, const auto& reach) {
    if (node.is("Range")) {
      mark(node, kOnHostAttr);
      mark(node, kGivesSizesAttr);
    }
    if (!is_size_arithmetic(node)) return;
    for (const Value input : node.inputs()) reach(*input.node);
  });
}

// The nodes of segments that need nothing but replicated inputs and the device's place.
class SourceWork {
 public:
  explicit SourceWork(bool is_entry) : is_entry_(is_entry) {}

  void visit(Node& node) {
    const auto is_size = [&](Value input) {
      return is_small_number(*input.node) || sizes_.contains(input.node) ||
             (is_function_arg(*input.node) && input.node->has_attr(kGivesSizesAttr));
    };
    const std::span<const Value> inputs = node.inputs();
    if (inputs.empty() || !node.controls().empty() ||
        !std::all_of(inputs.begin() + 1, inputs.end(), is_size))
      return;
    if (is_size(inputs[0]) && is_size_arithmetic(node)) sizes_.insert(&node);
    const auto comes_from_gpu = [&](Value input) {
      return input.node->has_attr(kOnFirstGpuAttr) || from_gpu_.contains(input.node);
    };
    if (std::ranges::any_of(inputs, comes_from_gpu)) from_gpu_.insert(&node);
    if (!is_replicated_input(*inputs[0].node)) return;
    if (node.is("EnsureShape") || node.is("Reshape")) views_.insert(&node);
    if (has_trait(node, kReadsShape)) sizes_.insert(&node);
    if (has_trait(node, kReadsShape) || node.is("Slice")) mark_with_sources(node);
  }

 private:
  bool is_replicated_input(const Node& node) const {
    return (is_entry_ && is_function_arg(node)) || node.has_attr(kOnceAttr) ||
           node.has_attr(kStreamedAttr) || views_.contains(&node);
  }

  void mark_with_sources(Node& root) {
    for (std::vector<Node*> pending = {&root}; !pending.empty();) {
      Node* node = pending.back();
      pending.pop_back();
      if (node->has_attr(kAtSourceAttr)) continue;
      mark(*node, kAtSourceAttr);
      if (from_gpu_.contains(node)) mark(*node, kOnFirstGpuAttr);
      for (const Value input : node->inputs()) {
        if (sizes_.contains(input.node) || views_.contains(input.node))
          pending.push_back(input.node);
      }
    }
  }

  bool is_entry_;
  NodeSet sizes_;
  NodeSet views_;
  NodeSet from_gpu_;
};

}  // namespace

bool is_size_arithmetic(const Node& node) {
  static const absl::flat_hash_set<std::string_view> kOps = {
      "Abs",          "Add",       "AddN",     "AddV2",     "All",         "Any",
      "Cast",         "ConcatV2",  "Cumsum",   "Div",       "EnsureShape", "Equal",
      "ExpandDims",   "FloorDiv",  "FloorMod", "GatherV2",  "Greater",     "GreaterEqual",
      "Identity",     "LeftShift", "Less",     "LessEqual", "LogicalAnd",  "LogicalNot",
      "LogicalOr",    "Max",       "Maximum",  "Merge",     "Min",         "Minimum",
      "Mul",          "Neg",       "NotEqual", "Pack",      "Prod",        "Reshape",
      "Select",       "SelectV2",  "Slice",    "Split",     "SplitV",      "Squeeze",
      "StridedSlice", "Sub",       "Sum",      "Transpose", "Unpack"};
  return node.num_outputs() > 0 && is_counting_type(node.output_types()[0]) &&
         kOps.contains(node.op());
}

void mark_host_work(LocalProgram& program) {
  std::vector<Node*> nodes;
  for (Function* region : regions_in(program)) {
    std::ranges::copy_if(region->body().nodes(), std::back_inserter(nodes),
                         [](const Node* node) { return !is_interface(*node); });
  }
  ResourceUsers users;
  for (Node* node : nodes) users.add(*node);
  users.move_to_host(filtered(nodes, [](Node* node) { return needs_host(*node); }));
  for (Node* node : nodes) {
    const bool is_on_host = node->has_attr(kOnHostAttr);
    if (node->has_attr(kOnceAttr) && !is_on_host) mark(*node, kOnFirstGpuAttr);
    if (gives_host_scalar(*node, program)) mark(*node, kGivesSizesAttr);
    if (is_collective(*node)) mark_ranges_of_pieces(*node);
    if (const int variable = variable_number(*node); variable >= 0 && is_on_host)
      program.variables[variable].variable.is_on_host = true;
  }
}

void stream_inputs(Node& loop) {
  const std::vector<Node*>& args = regions_of(loop)[0]->args();
  for (int i = 1; i < loop.num_inputs(); ++i) {
    if (is_function_arg(*loop.input(i).node)) {
      mark(*args[i], kStreamedAttr);
    } else if (loop.input(i).type() == DataType::kInt64 && (i == 1 || i >= num_carried(loop))) {
      mark(*args[i], kGivesSizesAttr);
    }
  }
}

void slice_at_source(std::vector<Step>& steps, bool is_entry) {
  SourceWork work(is_entry);
  for (const Step& step : steps) {
    for (Node* node : step.nodes) {
      if (step.kind == Step::Kind::kSegment) work.visit(*node);
    }
  }
  for (Step& step : std::exchange(steps, {})) {
    const auto split_off = [&](bool on_gpu) {
      const auto rest = std::stable_partition(step.nodes.begin(), step.nodes.end(), [&](Node* n) {
        return n->has_attr(kAtSourceAttr) && n->has_attr(kOnFirstGpuAttr) == on_gpu;
      });
      if (rest != step.nodes.begin()) steps.push_back({step.kind, {step.nodes.begin(), rest}});
      step.nodes.erase(step.nodes.begin(), rest);
    };
    split_off(/*on_gpu=*/false);
    split_off(/*on_gpu=*/true);
    if (!step.nodes.empty()) steps.push_back(std::move(step));
  }
}

}  // namespace graphshard
