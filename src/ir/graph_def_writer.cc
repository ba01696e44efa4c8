#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <cctype>
#include <initializer_list>

#include "ir/diagnostics.h"
#include "ir/graph_def.h"
#include "support/wire.h"

namespace graphshard {
namespace {

void copy_fields_except(std::string_view message, std::initializer_list<uint32_t> rewritten,
                        WireWriter& out) {
  for (WireReader in(message); in.next();) {
    if (std::find(rewritten.begin(), rewritten.end(), in.field()) == rewritten.end()) {
      out.raw(in.whole_field());
    }
  }
}

class UniqueNames {
 public:
  std::string claim(const std::string& base) {
    std::string name = base;
    while (!taken_.insert(name).second) name = fmt::format("{}_{}", base, ++last_suffix_[base]);
    return name;
  }

 private:
  absl::flat_hash_set<std::string> taken_;
  absl::flat_hash_map<std::string, int> last_suffix_;
};

class NodeWriter {
 public:
  explicit NodeWriter(const Graph& graph) : in_function_(graph.function() != nullptr) {}

  void write(const Node& node, uint32_t field, WireWriter& out) {
    if (node.is_untouched()) {
      out.bytes(field, node.source_bytes());
      return;
    }
    scratch_.clear();
    scratch_.bytes(1, node.name()).bytes(2, node.op());
    for (const Value input : node.inputs()) scratch_.bytes(3, spell(node, input));
    for (const Node* control : node.controls()) {
      scratch_.bytes(3, name_.assign("^").append(control->name()));
    }
    if (!node.device().empty()) scratch_.bytes(4, node.device());
    for (const Attr& attr : node.attrs()) scratch_.entry(5, attr.key, attr.value.bytes());
    copy_fields_except(node.source_bytes(), {1, 2, 3, 4, 5}, scratch_);
    out.bytes(field, scratch_.view());
  }

  // Valid until the next call.
  std::string_view spell(const Node& user, Value value) {
    const Node& source = *value.node;
    if (source.is_removed()) fail_at(user, "internal error: its input '{}' is gone", source.name());
    if (in_function_ ? source.is("_Arg") : value.index == 0) return source.name();
    name_.assign(source.name()).append(":");
    if (!in_function_) return name_.append(std::to_string(value.index));
    const OpSignature* op = source.signature();
    if (op == nullptr) {
      const std::string_view seen =
          source.module().spelling_of_unknown_output(source.op(), value.index);
      if (seen.empty()) fail_at(source, "the op's signature is needed, but it is unknown");
      return name_.append(seen);
    }
    int index = value.index;
    for (const ArgSignature& arg : op->outputs) {
      if (&arg == &op->outputs.back() || index < source.arg_length(arg)) {
        return name_.append(arg.name).append(":").append(std::to_string(index));
      }
      index -= source.arg_length(arg);
    }
    fail_at(source, "output {} is used, but there is none", value.index);
  }

 private:
  bool in_function_;
  WireWriter scratch_;
  std::string name_;
};

// The body names its arguments as the signature does, so their nodes must have legal names.
void legalize_arg_nodes(Function& function) {
  for (Node* arg : function.args()) arg->rename(legal_argument_name(arg->name()));
  function.set_results(function.results());  // Their names must differ from the new ones.
}

std::string arg_def(const Node& node, std::string_view name) {
  WireWriter out;
  out.bytes(1, name);
  if (const AttrValue type = node.attr("T"); type.kind() == AttrValue::Kind::kPlaceholder) {
    out.bytes(4, type.placeholder());
  } else {
    out.integer(3, static_cast<int>(type.type()));
  }
  copy_fields_except(node.source_bytes(), {1, 3, 4}, out);
  return out.take();
}

void write_arg_attrs(Function& function, WireWriter& out) {
  for (size_t i = 0; i < function.args().size(); ++i) {
    WireWriter attrs;
    for (const Attr& attr : function.args()[i]->attrs()) {
      if (attr.key.starts_with('_')) attrs.entry(1, attr.key, attr.value.bytes());
    }
    if (attrs.view().empty()) continue;
    out.bytes(7, WireWriter().integer(1, static_cast<int64_t>(i)).bytes(2, attrs.view()).view());
  }
}

std::string write_function(Function& function) {
  legalize_arg_nodes(function);
  const OpSignature& op = function.signature();
  NodeWriter nodes(function.body());
  WireWriter signature;
  WireWriter returns;
  signature.bytes(1, function.name());
  for (const Node* arg : function.args()) signature.bytes(2, arg_def(*arg, arg->name()));
  for (size_t i = 0; i < function.results().size(); ++i) {
    const Node& result = *function.results()[i];
    signature.bytes(3, arg_def(result, op.outputs[i].name));
    returns.entry(4, op.outputs[i].name, nodes.spell(result, result.input(0)));
  }
  if (op.is_stateful) signature.integer(17, 1);
  UniqueNames control_names;
  for (const Node* result : function.control_results()) {
    for (const Node* effect : result->controls()) {
      const std::string name = control_names.claim(std::string(result->name()));
      signature.bytes(20, name);
      returns.entry(6, name, effect->name());
    }
  }
  copy_fields_except(bytes_field(function.source_bytes(), 1), {1, 2, 3, 17, 20}, signature);

  WireWriter out;
  out.bytes(1, signature.view());
  for (const Node* node : function.body().nodes()) {
    if (!is_function_arg(*node) && !is_function_result(*node)) nodes.write(*node, 3, out);
  }
  out.raw(returns.view());
  for (const Attr& attr : function.attrs()) out.entry(5, attr.key, attr.value.bytes());
  write_arg_attrs(function, out);
  // Field 8 numbers resource arguments by position, which a pass may have changed.
  copy_fields_except(function.source_bytes(), {1, 3, 4, 5, 6, 7, 8}, out);
  return out.take();
}

}  // namespace

std::string spell_in_function(Value value) {
  return std::string(NodeWriter(value.node->graph()).spell(*value.node, value));
}

std::string legal_argument_name(std::string_view name) {
  std::string legal;
  for (const char c : name) {
    const auto byte = static_cast<unsigned char>(c);
    legal += std::isalnum(byte) != 0 ? static_cast<char>(std::tolower(byte)) : '_';
  }
  return !legal.empty() && std::islower(legal[0]) != 0 ? legal : "v" + legal;
}

void name_arguments(OpSignature& signature, Arena& arena) {
  UniqueNames names;
  for (auto* list : {&signature.inputs, &signature.outputs}) {
    for (ArgSignature& arg : *list) {
      const std::string name = names.claim(legal_argument_name(arg.name));
      if (name != arg.name) arg.name = arena.copy(name);
    }
  }
}

std::string write_graph_def(Module& module) {
  WireWriter library;
  for (Function* function : module.functions()) {
    if (function->is_untouched()) {
      library.bytes(1, function->source_bytes());
    } else {
      library.bytes(1, write_function(*function));
    }
  }
  library.raw(module.other_library_fields);

  const std::vector<Node*> nodes = module.graph().nodes();
  size_t estimate = library.view().size();
  for (const Node* node : nodes) estimate += node->source_bytes().size() + 128;
  WireWriter out;
  out.reserve(estimate);
  NodeWriter writer(module.graph());
  for (const Node* node : nodes) writer.write(*node, 1, out);
  if (module.has_library || !library.view().empty()) out.bytes(2, library.view());
  if (module.versions) out.bytes(4, *module.versions);
  return out.raw(module.other_graph_fields).take();
}

}  // namespace graphshard
