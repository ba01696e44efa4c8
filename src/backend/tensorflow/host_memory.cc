#include "backend/tensorflow/host_memory.h"

#include "analysis/compiled.h"
#include "backend/tensorflow/host_signals.h"
#include "backend/tensorflow/host_values.h"
#include "ir/call_graph.h"
#include "ir/traversal.h"
#include "local/host_work.h"
#include "ops/kernels.h"

namespace graphshard {
namespace {

// How the nodes of a graph get their devices.
enum class Setting : uint8_t {
  kPlaced,        // They name them: an entry, or the body of a loop that spans devices.
  kOnHost,        // All run on the CPU that calls the function.
  kOnGpu,         // Those that do not name the host run on the GPU that the function is for.
  kSteeredByGpu,  // The same, in a loop or a conditional that stands on that GPU.
};

bool travels_as_int32(DataType type, Home home) {
  return home == Home::kSize && type != DataType::kInt32;
}

// What all graphs share: each function is rewritten once for each way in which it is used.
class Versions {
 public:
  Versions(FunctionLibrary& library, const Target& target, bool is_embedded)
      : library(library), target(target), is_embedded(is_embedded) {}

  Function& of(Function& function, const Homes& args, const Homes& results, Setting setting);

  FunctionLibrary& library;
  const Target& target;
  bool is_embedded;
  HostValues values;

 private:
  std::map<std::tuple<const Function*, Homes, Homes, Setting>, Function*> made_;
};

class GraphRewriter {
 public:
  GraphRewriter(Versions& versions, Graph& graph, Setting setting, HostValues::Table homes)
      : versions_(versions),
        placement_(versions.library.placement()),
        builder_(graph, setting == Setting::kPlaced ? "graphshard/size" : "size"),
        setting_(setting),
        homes_(std::move(homes)) {}

  // `nodes` come in an order in which they can run.
  void rewrite(std::span<Node* const> nodes) {
    for (Node* node : nodes) {
      node->remove_attr(kGivesSizesAttr);
      if (is_interface(*node)) continue;
      function_attrs_of(*node).empty() ? place(*node) : rewrite_owner(*node);
    }
  }

  // After the node has been made to give an int32 in the place of `type`.
  void restore_type(Value packed, DataType type) {
    const std::vector<Use> uses = uses_of(packed);
    if (uses.empty()) return;
    const Value plain = convert(packed, type);
    for (const Use use : uses) use.redirect(plain);
    homes_.set(plain, Home::kSize);
    packed_[plain] = packed;
    restored_.push_back(plain.node);
  }

  Value as_int32(Value size) {
    Value& packed = packed_[size];
    if (!packed) packed = convert(size, DataType::kInt32);
    return packed;
  }

  // For the nodes from `first_id` on.
  void finish(size_t first_id, std::string_view results_on = "") {
    Graph& graph = builder_.graph();
    for (Node* restored : restored_) {
      if (restored->uses().empty()) graph.remove(restored);
    }
    if (setting_ == Setting::kOnHost) return;
    const auto own_nodes = [&] {
      return filtered(graph.nodes(), [&](const Node* node) { return node->id() >= first_id; });
    };
    for (Node* node : own_nodes()) {
      if (is_constant(*node)) place_constant(*node);
    }
    if (setting_ == Setting::kPlaced)
      return signal_between_devices(own_nodes(), placement_, results_on);
    signal_within(*graph.function(), versions_.target.host, setting_ == Setting::kSteeredByGpu);
  }

 private:
  std::string_view host_of(const Node& node) const {
    return setting_ == Setting::kOnHost ? "" : placement_.host_of(node.device());
  }
  bool runs_on_host(const Node& node) const {
    return setting_ == Setting::kOnHost || is_on_cpu(node);
  }

  // The two halves of an int64 are a view of it.
  Value convert(Value value, DataType type) {
    Builder host = builder_.on(host_of(*value.node));
    if (type == DataType::kBool || value.type() == DataType::kBool) return host.cast(value, type);
    return host.bitcast(value, type);
  }

  void place(Node& node) {
    if (runs_on_host(node)) return;
    const bool is_arithmetic = homes_.is_arithmetic(node);
    if (!is_arithmetic && !homes_.needs_host(node)) return;
    node.remove_attr(kMayCompileAttr);
    if (!is_arithmetic || !gpu_works_in_host_memory(node)) node.set_device(host_of(node));
  }

  // Each user gets the constant in the memory that it reads.
  void place_constant(Node& constant) {
    if (!is_size_constant(constant) || constant.output().type() == DataType::kInt32) {
      const auto reads_on_host = [](Use use) { return is_on_cpu(*use.user); };
      if (setting_ != Setting::kPlaced && std::ranges::all_of(constant.uses(), reads_on_host))
        constant.set_device(versions_.target.host);
      return;
    }
    std::map<std::pair<std::string_view, bool>, Node*> copies;
    for (const Use use : data_uses(constant)) {
      const Node& user = *use.user;
      if (is_interface(user) || user.may_name_functions() || user.has_attr(kMayCompileAttr))
        continue;
      if (setting_ == Setting::kPlaced && !is_on_cpu(user) && !is_on_gpu(user)) continue;
      const bool is_read_beside_gpu = !is_on_cpu(user) && gpu_reads_host_memory(user, use.input);
      // Grappler makes a Const of a HostConst again, unless that is pinned.
      const bool is_host_const = is_read_beside_gpu && setting_ != Setting::kPlaced;
      const std::string_view device =
          is_read_beside_gpu && !is_host_const ? host_of(user) : user.device();
      if (device == constant.device() && !is_host_const) continue;
      Node*& copy = copies[{device, is_host_const}];
      if (copy == nullptr) {
        copy = builder_.graph().add_copy(constant, constant.name());
        copy->set_device(device);
        if (is_host_const) {
          copy->set_op("HostConst");
          copy->set_attr(kPinnedAttr, attr::boolean(true));
        }
        for (Node* control : constant.controls()) copy->add_control(control);
      }
      use.redirect(copy->output());
    }
    if (!copies.empty() && constant.uses().empty()) builder_.graph().remove(&constant);
  }

  // TensorFlow keeps what a loop carries, or an inlined call takes, on the device of its source.
  void pass_through(Node& owner, int input, std::string_view device) {
    const Value source = owner.input(input);
    const bool is_plain = !is_function_arg(*source.node) && !source.node->may_name_functions();
    if (is_plain && source.node->device() == device) return;
    const Value same = builder_.on(device).op("Identity", {source});
    if (setting_ != Setting::kPlaced) same.node->set_attr(kPinnedAttr, attr::boolean(true));
    owner.set_input(input, same);
  }

  // For a loop, a conditional or a call.
  void rewrite_owner(Node& owner) {
    const std::vector<std::string_view> keys = function_attrs_of(owner);
    const bool is_loop = keys[0] == "body";
    const bool is_call = keys[0] == "f";
    const int first_arg = is_loop || is_call ? 0 : 1;
    const Homes results = homes_.of(owner.outputs());
    const Homes args = is_loop ? results : homes_.of(owner.inputs().subspan(first_arg));
    const bool spans_devices = setting_ == Setting::kPlaced && owner.device().empty();
    const bool may_move = !runs_on_host(owner) && !spans_devices;
    bool moves_to_host =
        may_move && (is_one_of(Home::kHostOnly, args) || is_one_of(Home::kHostOnly, results));
    // A Session lowers the loops of a function that is not inlined from the inside out. What an
    // inner one gives on a GPU would then be tied to the host as well.
    if (may_move && is_call)
      moves_to_host |=
          placement_
              .contents_of(versions_.of(*called_function(owner), args, results, Setting::kOnGpu))
              .host_regions;
    Setting inner = is_call || moves_to_host ? Setting::kOnGpu : Setting::kSteeredByGpu;
    if (runs_on_host(owner)) inner = Setting::kOnHost;
    if (spans_devices) inner = Setting::kPlaced;

    const std::vector<DataType> types = types_of(owner.outputs());
    for (int i = first_arg; i < owner.num_inputs(); ++i) {
      const Home home = args[i - first_arg];
      if (travels_as_int32(owner.input(i).type(), home))
        owner.set_input(i, as_int32(owner.input(i)));
      const DataType type = owner.input(i).type();
      if (home == Home::kHostOnly && inner != Setting::kOnHost) {
        pass_through(owner, i, host_of(spans_devices ? *owner.input(i).node : owner));
      } else if (is_loop && spans_devices) {
        if (i == 0) pass_through(owner, i, versions_.target.host);
      } else if (is_loop && inner == Setting::kSteeredByGpu) {
        if (type == DataType::kInt32) pass_through(owner, i, owner.device());
      } else if (is_loop && moves_to_host && home == Home::kDevice && is_floating(type)) {
        pass_through(owner, i, owner.device());
      }
    }
    if (first_arg > 0 && inner == Setting::kSteeredByGpu) pass_through(owner, 0, owner.device());
    for (const std::string_view key : keys) {
      const Homes& given = key == "cond" ? Homes(1, Home::kDevice) : results;
      std::vector<FunctionRef> names;
      for (Function* function : functions_in_attr(owner, key)) {
        Function& version = versions_.of(*function, args, given, inner);
        names.push_back({localized(version, owner, moves_to_host).name()});
      }
      owner.set_attr(key, key == "branches" ? attr::functions(names) : attr::function(names[0]));
    }
    if (moves_to_host && is_call) {
      called_function(owner)->remove_attr("_noinline");
      owner.set_attr("_lower_as_multi_device_function", attr::boolean(true));
    }
    // A user's resource that names no device would follow the loop to the host.
    if (moves_to_host || (spans_devices && !versions_.is_embedded))
      owner.set_device(host_of(owner));
    retype(owner, types, results, is_loop);
  }

  Function& localized(Function& function, const Node& owner, bool moves_to_host) {
    if (setting_ != Setting::kPlaced) return function;
    return moves_to_host ? placement_.explicit_version_for(function, owner.device())
                         : placement_.version_for(function, owner.device());
  }

  void retype(Node& owner, const std::vector<DataType>& types, const Homes& results, bool is_loop) {
    std::vector<DataType> packed = types;
    for (size_t i = 0; i < types.size(); ++i) {
      if (travels_as_int32(types[i], results[i])) packed[i] = DataType::kInt32;
    }
    infer_attrs_from_inputs(owner);
    if (packed == types) return;
    if (!is_loop) owner.set_attr("Tout", attr::types(packed));
    owner.remove_attr("_output_shapes");
    for (int i = 0; i < std::ssize(types); ++i) {
      if (packed[i] != types[i]) restore_type(owner.output(i), types[i]);
    }
  }

  Versions& versions_;
  HostPlacement& placement_;
  Builder builder_;
  Setting setting_;
  HostValues::Table homes_;
  absl::flat_hash_map<Value, Value> packed_;
  std::vector<Node*> restored_;
};

Function& Versions::of(Function& function, const Homes& args, const Homes& results,
                       Setting setting) {
  Function*& made = made_[{&function, args, results, setting}];
  if (made != nullptr) return *made;
  Function& copy = *(made = library.output().add_copy(function, function.name()));
  const std::vector<Node*> nodes = topological_order(copy.body());
  GraphRewriter rewriter(*this, copy.body(), setting, values.find(copy, args));
  for (size_t i = 0; i < args.size(); ++i) {
    Node& arg = *copy.args()[i];
    const DataType type = arg.output().type();
    if (!travels_as_int32(type, args[i])) continue;
    arg.set_attr("T", attr::type(DataType::kInt32));
    rewriter.restore_type(arg.output(), type);
  }
  rewriter.rewrite(nodes);
  for (size_t i = 0; i < results.size(); ++i) {
    Node& result = *copy.results()[i];
    if (!travels_as_int32(result.input(0).type(), results[i])) continue;
    result.set_input(0, rewriter.as_int32(result.input(0)));
    result.set_attr("T", attr::type(DataType::kInt32));
  }
  copy.set_results(copy.results());  // Its signature has changed.
  rewriter.finish(0, is_embedded ? "" : std::string_view(target.host));
  if (setting == Setting::kPlaced) note_statefulness(copy);
  return copy;
}

void rewrite_graph(Graph& graph, size_t first_id, Versions versions) {
  const std::vector<Node*> nodes =
      filtered(topological_order(graph), [&](const Node* node) { return node->id() >= first_id; });
  GraphRewriter rewriter(versions, graph, Setting::kPlaced, versions.values.find(nodes));
  rewriter.rewrite(nodes);
  rewriter.finish(first_id);
}

}  // namespace

void keep_on_hosts(Graph& graph, FunctionLibrary& library, const Target& target) {
  rewrite_graph(graph, 0, {library, target, /*is_embedded=*/false});
}

void keep_on_hosts(Graph& graph, size_t first_id, std::vector<std::vector<Value>>& results,
                   FunctionLibrary& library, const Target& target) {
  Node* holder = graph.add("results", "NoOp");
  for (const std::vector<Value>& values : results) {
    for (const Value value : values) {
      if (value) holder->add_input(value);
    }
  }
  rewrite_graph(graph, first_id, {library, target, /*is_embedded=*/true});
  int next = 0;
  for (std::vector<Value>& values : results) {
    for (Value& value : values) value = value ? holder->input(next++) : value;
  }
  graph.remove(holder);
}

}  // namespace graphshard
