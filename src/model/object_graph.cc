#include "model/object_graph.h"

#include "support/error.h"
#include "support/text.h"
#include "support/wire.h"

namespace graphshard {
namespace {

// Flattens a StructuredValue in the order of tf.nest, and describes it.
class StructureFlattener {
 public:
  std::vector<TensorLeaf> leaves;
  bool is_plain = true;
  bool has_true = false;

  // Results take their names from dictionaries alone: their specs bear the names of inner nodes.
  explicit StructureFlattener(bool use_spec_names) : use_spec_names_(use_spec_names) {}

  std::string visit(std::string_view value, const std::string& keys = "", int depth = 0) {
    if (depth > kDeepestStructure) fail("a saved function's signature is nested too deeply");
    WireReader in(value);
    switch (in.next() ? in.field() : kNone) {
      case kNone:
        return "None";
      case kInteger:
        return std::to_string(protozero::decode_zigzag64(static_cast<uint64_t>(in.integer())));
      case kString:
        return fmt::format("'{}'", in.bytes());
      case kBool:
        if (in.integer() == 0) return "False";
        has_true = true;
        return "True";
      case kTensorSpec:
      case kBoundedTensorSpec:
        return add_leaf(in.bytes(), keys);
      case kTypeSpec:
        is_plain = false;
        return "composite";
      case kList:
      case kTuple:
        return visit_sequence(in.bytes(), keys, depth);
      case kDictionary:
      case kNamedTuple:
        return visit_entries(in.field() == kDictionary, in.bytes(), keys, depth);
      default:
        // Only told apart, so that traces for different constants do not look alike.
        return fmt::format("constant{:04x}", checksum(value));
    }
  }

 private:
  enum : uint32_t {
    kNone = 1,
    kInteger = 12,
    kString = 13,
    kBool = 14,
    kTensorSpec = 33,
    kTypeSpec = 34,
    kBoundedTensorSpec = 35,
    kList = 51,
    kTuple = 52,
    kDictionary = 53,
    kNamedTuple = 54,
  };
  static constexpr int kDeepestStructure = 100;

  static uint32_t checksum(std::string_view bytes) {
    uint32_t sum = 0;
    for (const char c : bytes) sum = sum * 31 + static_cast<unsigned char>(c);
    return sum;
  }

  std::string add_leaf(std::string_view spec, const std::string& keys) {
    const std::string_view name = use_spec_names_ ? bytes_field(spec, 1) : "";
    leaves.push_back({name.empty() ? keys : std::string(name),
                      static_cast<DataType>(integer_field(spec, 3)),
                      StaticShape::decode(bytes_field(spec, 2))});
    return type_name(leaves.back().type) + leaves.back().shape.to_string();
  }

  std::string visit_sequence(std::string_view sequence, const std::string& keys, int depth) {
    std::vector<std::string> items;
    for (WireReader in(sequence); in.next();) items.push_back(visit(in.bytes(), keys, depth + 1));
    return "(" + join(items, ", ") + ")";
  }

  std::string visit_entries(bool is_dictionary, std::string_view message, const std::string& keys,
                            int depth) {
    std::vector<std::pair<std::string_view, std::string_view>> entries;
    for (const std::string_view entry : repeated_bytes(message, is_dictionary ? 1 : 2))
      entries.emplace_back(bytes_field(entry, 1), bytes_field(entry, 2));
    if (is_dictionary) std::ranges::sort(entries);
    std::vector<std::string> items;
    for (const auto& [key, value] : entries) {
      const std::string inner = fmt::format("{}{}{}", keys, keys.empty() ? "" : "_", key);
      items.push_back(fmt::format("{}={}", key, visit(value, inner, depth + 1)));
    }
    return "{" + join(items, ", ") + "}";
  }

  bool use_spec_names_;
};

size_t checked_object_id(int64_t id, size_t count) {
  if (id < 0 || static_cast<size_t>(id) >= count) fail("the object graph has no object {}", id);
  return static_cast<size_t>(id);
}

SavedObject decode_object(std::string_view message, size_t count) {
  SavedObject object;
  for (WireReader in(message); in.next();) {
    if (in.field() == 1) {
      const std::string_view child = in.bytes();
      object.children.emplace_back(bytes_field(child, 2),
                                   checked_object_id(integer_field(child, 1), count));
    } else if (in.field() >= 5 && in.field() <= 10) {
      object.kind = static_cast<SavedObject::Kind>(in.field());
      object.details = in.bytes();
    }
  }
  return object;
}

std::string escaped_for_checkpoint(std::string_view name) {
  std::string escaped;
  for (const char c : name) escaped += c == '.' ? ".." : c == '/' ? ".S" : std::string(1, c);
  return escaped;
}

std::vector<std::string_view> trace_names(const SavedObject& object) {
  const bool is_function = object.kind == SavedObject::Kind::kFunction ||
                           object.kind == SavedObject::Kind::kConcreteFunction;
  return repeated_bytes(is_function ? object.details : "", 1);
}

}  // namespace

ObjectGraph::ObjectGraph(std::string_view saved_object_graph) {
  const std::vector<std::string_view> messages = repeated_bytes(saved_object_graph, 1);
  for (const std::string_view entry : repeated_bytes(saved_object_graph, 2))
    concrete_functions_[bytes_field(entry, 1)] = bytes_field(entry, 2);
  for (const std::string_view message : messages)
    objects_.push_back(decode_object(message, messages.size()));
  if (!objects_.empty()) find_shortest_paths(messages);
}

void ObjectGraph::find_shortest_paths(const std::vector<std::string_view>& messages) {
  steps_.resize(objects_.size());
  steps_[0].reached = true;
  breadth_first_ = {0};
  for (size_t i = 0; i < breadth_first_.size(); ++i) {
    for (const auto& [name, child] : objects_[breadth_first_[i]].children) {
      if (steps_[child].reached) continue;
      steps_[child] = {true, breadth_first_[i], name};
      breadth_first_.push_back(child);
    }
  }
  for (const size_t optimizer : breadth_first_) {
    for (const std::string_view slot : repeated_bytes(messages[optimizer], 3)) {
      const size_t variable = checked_object_id(integer_field(slot, 1), objects_.size());
      Step& step = steps_[checked_object_id(integer_field(slot, 3), objects_.size())];
      if (!step.reached && steps_[variable].reached)
        step = {true, variable, bytes_field(slot, 2), optimizer};
    }
  }
}

std::vector<std::string_view> ObjectGraph::attributes_to(size_t object) const {
  std::vector<std::string_view> names;
  for (; object != 0; object = steps_[object].parent) names.push_back(steps_[object].name);
  std::ranges::reverse(names);
  return names;
}

std::string ObjectGraph::path(size_t object) const { return join(attributes_to(object), "."); }

std::string ObjectGraph::checkpoint_path(size_t object) const {
  const auto plain_path = [&](size_t to) {
    return join(mapped(attributes_to(to), escaped_for_checkpoint), "/");
  };
  const Step& step = steps_[object];
  if (!step.optimizer) return plain_path(object);
  return fmt::format("{}/.OPTIMIZER_SLOT/{}/{}", plain_path(step.parent),
                     plain_path(*step.optimizer), escaped_for_checkpoint(step.name));
}

const SavedObject* ObjectGraph::find(std::string_view path) const {
  const SavedObject* object = objects_.empty() ? nullptr : objects_.data();
  while (object != nullptr && !path.empty()) {
    const SavedObject* next = nullptr;
    size_t taken = 0;
    // The longest name wins, since a name may hold a separator.
    for (const auto& [name, child] : object->children) {
      if (!path.starts_with(name) || name.size() <= taken) continue;
      if (path.size() > name.size() && path[name.size()] != '.' && path[name.size()] != '/')
        continue;
      next = &objects_[child];
      taken = name.size();
    }
    object = next;
    path.remove_prefix(std::min(taken + 1, path.size()));
  }
  return object;
}

std::vector<size_t> ObjectGraph::saved_functions() const {
  const SavedObject* signatures = find("signatures");
  std::vector<size_t> found;
  for (const size_t id : breadth_first_) {
    const std::string_view name = steps_[id].name;
    const bool is_own = &objects_[steps_[id].parent] == signatures || name == "_create_resource" ||
                        name == "_initialize" || name == "_destroy_resource" ||
                        name.starts_with("trace_");
    if (!is_own && !trace_names(objects_[id]).empty()) found.push_back(id);
  }
  return found;
}

std::vector<size_t> ObjectGraph::captures_of(std::string_view saved_concrete_function) const {
  return mapped(repeated_integers(saved_concrete_function, 2),
                [&](int64_t id) { return checked_object_id(id, objects_.size()); });
}

std::vector<ConcreteFunction> ObjectGraph::traces_of(const SavedObject& function) const {
  std::vector<ConcreteFunction> traces;
  for (const std::string_view name : trace_names(function)) {
    const auto saved = concrete_functions_.find(name);
    if (saved == concrete_functions_.end()) fail("the object graph lacks the function '{}'", name);
    StructureFlattener arguments(true);
    StructureFlattener results(false);
    // A pair of positional and keyword arguments.
    std::string call = arguments.visit(bytes_field(saved->second, 3));
    if (call.ends_with(", {})")) call = call.substr(1, call.size() - 6);
    results.visit(bytes_field(saved->second, 4));
    traces.push_back({name, std::move(arguments.leaves), std::move(results.leaves),
                      arguments.is_plain, results.is_plain, std::move(call), arguments.has_true,
                      captures_of(saved->second), saved->second});
  }
  return traces;
}

std::map<std::string_view, std::vector<size_t>> ObjectGraph::captures_by_function() const {
  std::map<std::string_view, std::vector<size_t>> captures;
  for (const auto& [name, saved] : concrete_functions_) captures[name] = captures_of(saved);
  return captures;
}

}  // namespace graphshard
