#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"

namespace graphshard {

struct NewAttr {
  std::string_view key;
  EncodedAttr value;
};
using NewAttrs = std::vector<NewAttr>;

// Adds nodes to a graph. Type and count attrs that follow from the inputs are filled in.
class Builder {
 public:
  explicit Builder(Graph& graph, std::string_view scope = "", std::string_view device = "")
      : graph_(&graph), scope_(scope), device_(device) {}

  Graph& graph() const { return *graph_; }
  // Nodes are named "<scope>/<op>".
  void set_scope(std::string_view scope) { scope_ = scope; }
  // The nodes that follow are made for that one of the user's.
  void set_origin(const Origin& origin) { origin_ = origin; }
  std::string_view device() const { return device_; }
  Builder on(std::string_view device) const { return Builder(*graph_, scope_, device); }

  Node* node(std::string_view op, const std::vector<Value>& inputs, const NewAttrs& attrs = {});
  Node* named(std::string_view name, std::string_view op, const std::vector<Value>& inputs,
              const NewAttrs& attrs = {});
  // The first output.
  Value op(std::string_view op, const std::vector<Value>& inputs, const NewAttrs& attrs = {}) {
    return node(op, inputs, attrs)->output();
  }
  // A NoOp that waits for all of `nodes`.
  Node* after(const std::vector<Node*>& nodes);

  Value constant(std::string_view tensor_proto);
  Value integer(int64_t value, DataType type = DataType::kInt32);
  Value integers(const std::vector<int64_t>& values, DataType type = DataType::kInt32);
  // A scalar of any numeric or bool type.
  Value number(double value, DataType type);
  Value string(std::string_view value);
  Value strings(const std::vector<std::string>& values);
  // No node if it has that type already.
  Value cast(Value value, DataType type);
  Value bitcast(Value value, DataType type) {
    return op("Bitcast", {value}, {{"type", attr::type(type)}});
  }

 private:
  Graph* graph_;
  std::string scope_;
  std::string device_;
  std::optional<Origin> origin_;
};

// Sets the type and count attrs of `node` from its inputs as they are now. Where several inputs are
// lists of different lengths, their attrs must already give those lengths.
void infer_attrs_from_inputs(Node& node);

}  // namespace graphshard
