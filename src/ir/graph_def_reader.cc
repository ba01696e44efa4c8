#include <absl/container/flat_hash_map.h>

#include "ir/diagnostics.h"
#include "ir/graph_def.h"
#include "support/text.h"
#include "support/wire.h"

namespace graphshard {

// Builds one graph from NodeDefs: first all nodes, then their edges, as files may be unsorted.
class WireLoader {
 public:
  explicit WireLoader(Graph& graph) : graph_(graph), module_(graph.module()) {}

  void read_top_level(std::string_view graph_def) {
    reserve_nodes(graph_def, 1);
    for (WireReader in(graph_def); in.next();) {
      if (in.field() == 1) {
        add_node(in.bytes());
      } else if (in.field() == 2) {
        read_library(in.bytes());
      } else if (in.field() == 4) {
        module_.versions = module_.versions.value_or("").append(in.bytes());
      } else {
        if (in.field() == 5) module_.debug_info = in.bytes();
        module_.other_graph_fields += in.whole_field();
      }
    }
    connect();
    mark_untouched();
  }

  static void read_body(Function& function) { WireLoader(function.body_).read_function(function); }

 private:
  using Table = absl::flat_hash_map<std::string_view, std::string_view>;

  struct Pending {
    Node* node;
    size_t end_of_inputs;
  };

  void reserve_nodes(std::string_view message, uint32_t field) {
    size_t count = 0;
    for (WireReader in(message); in.next();) count += in.field() == field ? 1 : 0;
    graph_.reserve(count);
    pending_.reserve(count);
  }

  void read_library(std::string_view library) {
    module_.has_library = true;
    for (WireReader in(library); in.next();) {
      if (in.field() != 1) {
        module_.other_library_fields += in.whole_field();
        continue;
      }
      const std::string_view bytes = in.bytes();
      const std::string_view name = bytes_field(bytes_field(bytes, 1), 1);
      const Function* twin = module_.find_function(name);
      if (twin != nullptr && twin->source_bytes().size() != bytes.size()) {
        fail("two different functions are named '{}'", name);
      }
      if (twin == nullptr) module_.adopt(name, bytes);
    }
  }

  void read_function(Function& function) {
    const std::string_view bytes = function.source_bytes_;
    const std::string_view signature = bytes_field(bytes, 1);
    reserve_nodes(bytes, 3);
    for (WireReader in(signature); in.next();) {
      if (in.field() != 2) continue;
      Node* arg = graph_.add_unnamed();
      arg->op_ = "_Arg";
      set_interface(*arg, in.bytes());
      claim(arg);
      function.args_.push_back(arg);
    }
    Table results;
    std::vector<std::pair<std::string_view, std::string_view>> control_results;
    for (WireReader in(bytes); in.next();) {
      if (!in.is_delimited()) continue;
      const std::string_view item = in.bytes();
      if (in.field() == 3) add_node(item);
      if (in.field() == 4) results[bytes_field(item, 1)] = bytes_field(item, 2);
      if (in.field() == 5) function.attrs_.push_back(decode_attr_entry(item));
      if (in.field() == 6) control_results.emplace_back(bytes_field(item, 1), bytes_field(item, 2));
      if (in.field() == 7) read_arg_attrs(function, item);
    }
    connect();
    read_results(function, signature, results);
    std::sort(control_results.begin(), control_results.end());  // A map has no order of its own.
    for (const auto& [name, effect] : control_results) {
      Node* result = function.add_sink(name, "_ControlRetval");
      result->link_control(source_named(*result, effect));
      function.control_results_.push_back(result);
    }
    function.signature_is_stale_ = false;
    mark_untouched();
  }

  void read_results(Function& function, std::string_view signature, const Table& sources) {
    for (WireReader in(signature); in.next();) {
      if (in.field() != 3) continue;
      Node* result = function.add_sink("", "_Retval");
      set_interface(*result, in.bytes());
      const auto source = sources.find(result->name());
      if (source == sources.end()) fail_at(*result, "the function does not say what it returns");
      add_edges(*result, source->second);
      if (result->num_inputs() != 1) fail_at(*result, "'{}' is not one tensor", source->second);
      function.results_.push_back(result);
    }
  }

  static void set_interface(Node& node, std::string_view arg_def) {
    const ArgSignature arg = decode_arg_signature(arg_def);
    node.name_ = arg.name;
    node.source_bytes_ = arg_def;
    if (arg.is_list())
      fail_at(node, "a function's argument or result that is a list is not supported");
    node.set_attr("T",
                  arg.type_attr.empty() ? attr::type(arg.type) : attr::placeholder(arg.type_attr));
  }

  static void read_arg_attrs(Function& function, std::string_view entry) {
    const auto index = static_cast<size_t>(integer_field(entry, 1));
    if (index >= function.args_.size()) return;
    for (WireReader in(bytes_field(entry, 2)); in.next();) {
      if (in.field() != 1) continue;
      const Attr attr = decode_attr_entry(in.bytes());
      if (attr.key != "T") function.args_[index]->set_attr(attr.key, attr.value);
    }
  }

  void add_node(std::string_view bytes) {
    Node* node = graph_.add_unnamed();
    node->source_bytes_ = bytes;
    node->may_have_other_fields_ = false;
    attrs_.clear();
    for (WireReader in(bytes); in.next();) {
      if (in.field() == 1) graph_.prefetch_name(node->name_ = in.bytes());
      if (in.field() > 5) node->may_have_other_fields_ = true;
      if (in.field() == 2) node->op_ = in.bytes();
      if (in.field() == 3) input_names_.push_back(in.bytes());
      if (in.field() == 4) node->device_ = in.bytes();
      if (in.field() == 5) add_attr(decode_attr_entry(in.bytes()));
    }
    node->attrs_.reserve(module_.arena(), attrs_.size() + 1);  // Passes often add one.
    for (const Attr& attr : attrs_) node->attrs_.push_back(module_.arena(), attr);
    // Passes compare ops all the time, and the table's copy of the name is in the cache.
    node->signature_ = module_.find_op(node->op_);
    if (node->signature_ != nullptr) node->op_ = node->signature_->name;
    claim(node);
    connect_to_earlier_nodes(*node);
    pending_.push_back({node, input_names_.size()});
  }

  // Most inputs come from nodes that were just read and are still in the cache. The rest must wait.
  void connect_to_earlier_nodes(Node& node) {
    const auto first = input_names_.begin() +
                       static_cast<ptrdiff_t>(pending_.empty() ? 0 : pending_.back().end_of_inputs);
    auto next = first;
    for (; next != input_names_.end(); ++next) {
      Node* source = graph_.find(source_name(*next));
      if (source == nullptr) break;
      add_edges(node, *next, source);
    }
    input_names_.erase(first, next);
  }

  // As in any protobuf map, the last entry for a key wins.
  void add_attr(const Attr& attr) {
    const auto same_key = [&](const Attr& earlier) { return earlier.key == attr.key; };
    const auto earlier = std::find_if(attrs_.begin(), attrs_.end(), same_key);
    if (earlier == attrs_.end()) return attrs_.push_back(attr);
    *earlier = attr;
  }

  void claim(Node* node) {
    if (!graph_.claim_name(node, node->name_)) fail_at(*node, "another node has the same name");
  }

  void connect() {
    size_t next = 0;
    for (const auto [node, end] : pending_) {
      for (; next < end; ++next) add_edges(*node, input_names_[next]);
    }
  }

  Node* source_named(const Node& user, std::string_view name) const {
    Node* source = graph_.find(name);
    if (source != nullptr) return source;
    std::vector<std::string_view> names;
    for (const Node* node : graph_.nodes()) names.push_back(node->name());
    fail_at(user, "its input '{}' does not exist{}", name, suggestion(name, names));
  }

  std::string_view source_name(std::string_view input) const {
    if (input.starts_with('^')) return input.substr(1);
    const std::string_view path = split_tensor_name(input).first;
    return graph_.function() == nullptr ? path : path.substr(0, path.find(':'));
  }

  void add_edges(Node& user, std::string_view name) {
    add_edges(user, name, source_named(user, source_name(name)));
  }

  void add_edges(Node& user, std::string_view name, Node* source) {
    if (name.starts_with('^')) return user.link_control(source);
    const auto [path, index] = split_tensor_name(name);
    const size_t colon = graph_.function() == nullptr ? std::string_view::npos : path.find(':');
    if (colon == std::string_view::npos) return user.add_input({source, index});

    // In a function: "node:output:1", or "node:output" for all tensors of that output.

    const OpSignature* op = source->signature();
    if (op == nullptr) {
      return user.add_input(
          {source, module_.number_of_unknown_output(source->op(), name.substr(colon + 1))});
    }
    int first = 0;
    for (const ArgSignature& arg : op->outputs) {
      if (arg.name != path.substr(colon + 1)) {
        first += source->arg_length(arg);
      } else if (path.size() < name.size()) {
        return user.add_input({source, first + index});
      } else {
        for (int i = 0; i < source->arg_length(arg); ++i) user.add_input({source, first + i});
        return;
      }
    }
    fail_at(user, "its input '{}' names an output that {} does not have", name, source->op());
  }

  void mark_untouched() {
    for (const Pending& pending : pending_) pending.node->untouched_ = true;
    graph_.untouched_ = true;
  }

  Graph& graph_;
  Module& module_;
  std::vector<Pending> pending_;
  std::vector<std::string_view> input_names_;
  std::vector<Attr> attrs_;
};

void read_graph_def(std::string_view bytes, Module& module) {
  WireLoader(module.graph()).read_top_level(bytes);
}

void read_function_body(Function& function) { WireLoader::read_body(function); }

}  // namespace graphshard
