#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/attr.h"
#include "ir/op_signature.h"
#include "support/arena.h"

namespace graphshard {

class Function;
class Graph;
class Module;
class Node;

// One output of a node.
struct Value {
  Node* node = nullptr;
  int index = 0;

  explicit operator bool() const { return node != nullptr; }
  bool operator==(const Value&) const = default;
  DataType type() const;
  // "node:1".
  std::string name() const;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Value& value) {  // NOLINT: the name is Abseil's.
    return Hash::combine(std::move(hash), value.node, value.index);
  }
};

// An edge, as its source sees it.
struct Use {
  Node* user;
  int input;  // Negative for a control edge.

  bool is_control() const { return input < 0; }
};

// Where a node stood in the user's file, kept through every rewrite.
struct Origin {
  std::string_view node;
  std::string_view function;  // Empty at the top level.
  const Origin* call;         // The call that it was inlined through, if any.
};

// Nodes live in their module's arena: a pointer stays valid, even after the node is removed.
// Spans that a node returns are invalid after the next change to those edges or attrs.
class Node {
 public:
  // Unique in its graph and below `Graph::id_limit()`, to index side tables.
  uint32_t id() const { return id_; }
  Graph& graph() const { return *graph_; }
  Module& module() const;
  bool is_removed() const { return removed_; }

  std::string_view name() const { return name_; }
  std::string_view op() const { return op_; }
  bool is(std::string_view op) const { return op_ == op; }
  std::string_view device() const { return device_; }
  // Takes a number if the name is in use.
  void rename(std::string_view name);
  void set_op(std::string_view op);
  void set_device(std::string_view device);

  // Of TensorFlow's op, the model's custom op, or the library function; null if unknown.
  const OpSignature* signature() const;
  // The library function that it calls by name, if any.
  Function* function_as_op() const;
  // An op of unknown signature may have any effect.
  bool is_stateful() const;

  std::span<const Attr> attrs() const { return attrs_.view(); }
  // Falls back on the op's default.
  AttrValue attr(std::string_view key) const {
    const Attr* own = find_attr(key);
    return own != nullptr ? own->value : key.starts_with('_') ? AttrValue() : default_attr(key);
  }
  bool has_attr(std::string_view key) const { return find_attr(key) != nullptr; }
  void set_attr(std::string_view key, const EncodedAttr& value);
  // Shares the bytes, which must live as long as the module.
  void set_attr(std::string_view key, AttrValue value);
  void remove_attr(std::string_view key);

  int num_inputs() const { return static_cast<int>(inputs_.size()); }
  std::span<const Value> inputs() const { return inputs_.view(); }
  Value input(int i) const;
  void add_input(Value source);
  void set_input(int i, Value source);
  void set_inputs(const std::vector<Value>& sources);

  std::span<Node* const> controls() const { return controls_.view(); }
  void add_control(Node* source);  // At most once for each source.
  void remove_control(Node* source);
  void clear_controls();

  // For an op of unknown signature: as many as are in use, each of type kInvalid.
  int num_outputs() const { return static_cast<int>(output_types().size()); }
  std::span<const DataType> output_types() const;
  Value output(int i = 0) { return {this, i}; }
  std::vector<Value> outputs();
  // The types that the signature asks for; the signature must be known.
  std::vector<DataType> expected_input_types() const;
  // How many tensors an input or output of the signature stands for here.
  int arg_length(const ArgSignature& arg) const;

  // Data and control edges that leave this node, in no meaningful order.
  std::span<const Use> uses() const { return uses_.view(); }

  Origin origin() const;
  void set_origin(const Origin& origin);

  // The message that this node was read from, whose unknown fields are written back with it.
  std::string_view source_bytes() const { return source_bytes_; }
  // False only if `source_bytes` is known to have no such fields.
  bool may_have_other_fields() const { return may_have_other_fields_; }
  // Whether `source_bytes` still says all there is to say about this node.
  bool is_untouched() const { return untouched_; }
  void forget_source();

 private:
  friend class Graph;
  friend class Function;
  friend class Module;
  friend class WireLoader;

  Node() = default;
  Arena& arena() const;
  // Inline, so that comparing with a constant key takes no call.
  const Attr* find_attr(std::string_view key) const {
    for (const Attr& attr : attrs_) {
      if (attr.key == key) return &attr;
    }
    return nullptr;
  }
  AttrValue default_attr(std::string_view key) const;
  void touch();
  void link_control(Node* source);
  void unlink_control(size_t position);
  uint32_t add_use(Use use);
  void remove_use(uint32_t slot);
  void append_types(const ArgSignature& arg, std::vector<DataType>& types) const;

  // What walks over a graph read comes first, so that they touch few cache lines.
  uint32_t id_ = 0;
  mutable bool types_known_ = false;
  bool removed_ = false;
  bool untouched_ = false;
  bool named_ : 1 = true;
  bool may_have_other_fields_ : 1 = true;
  Graph* graph_ = nullptr;
  std::string_view op_;
  mutable const OpSignature* signature_ = nullptr;
  ArenaVector<Attr> attrs_;
  ArenaVector<Value> inputs_;
  ArenaVector<Node*> controls_;
  ArenaVector<Use> uses_;
  std::string_view name_;
  mutable ArenaVector<DataType> output_types_;
  std::string_view device_;
  std::string_view source_bytes_;
  const Origin* origin_ = nullptr;
  // Where each edge stands in its source's `uses_`, so that unlinking takes constant time.
  ArenaVector<uint32_t> input_slots_;
  ArenaVector<uint32_t> control_slots_;
};

// The top level of a module, or a function's body.
class Graph {
 public:
  Graph(Module& module, Function* function);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  Module& module() const { return module_; }
  Function* function() const { return function_; }  // Null at the top level.
  // Unique in the module and small, to index side tables.
  uint32_t number() const { return number_; }

  // A snapshot in order of creation, so the graph may change while it is walked.
  std::vector<Node*> nodes() const;
  size_t size() const { return size_; }
  size_t id_limit() const { return nodes_.size(); }

  Node* find(std::string_view name) const;
  // "node" or "node:1"; a null value if there is no such node.
  Value find_tensor(std::string_view name) const;

  // A name that is in use gets `_1`, `_2`, ... appended.
  Node* add(std::string_view name, std::string_view op);
  // The same op, device, attrs and origin, without edges. Both graphs must share one arena.
  Node* add_copy(const Node& node, std::string_view name);
  // Moves nodes here from another graph of the module, under new ids. The edges among them stay;
  // the caller must replace or remove all others.
  void take(std::span<Node* const> nodes);
  // Its remaining control consumers lose the edge. Data consumers must be rewired or removed too.
  void remove(Node* node);

  void replace_uses(Value from, Value to);
  void move_control_uses(Node* from, Node* to);
  // Both of the above, output for output.
  void replace_all_uses(Node* from, Node* to);

  bool is_untouched() const { return untouched_; }

 private:
  friend class Node;
  friend class Function;
  friend class WireLoader;
  struct Names;

  // In no name index: a function's results have a namespace of their own.
  Node* add_unnamed();
  // `name` must live as long as the module. False if it is in use.
  bool claim_name(Node* node, std::string_view name);
  void claim_unique_name(Node* node, std::string_view base);
  void release_name(Node* node);
  void prefetch_name(std::string_view name) const;
  void reserve(size_t count);

  Module& module_;
  Function* function_;
  uint32_t number_;
  std::vector<Node*> nodes_;
  size_t size_ = 0;
  std::unique_ptr<Names> names_;
  bool untouched_ = false;
};

// Splits "node:1" into the node's name and the output's number.
std::pair<std::string_view, int> split_tensor_name(std::string_view name);

// The data edges that carry `value`.
std::vector<Use> uses_of(Value value);
std::vector<DataType> types_of(std::span<const Value> values);

}  // namespace graphshard
