#include "passes/tables.h"

#include <map>

#include "ir/builder.h"
#include "ir/diagnostics.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

std::string name_of(const Node& handle) {
  const std::string_view shared = handle.attr("shared_name").string();
  return std::string(shared.empty() ? handle.origin().node : shared);
}

void note_contents(const Node& fill, Table& table) {
  for (const Value source : fill.inputs().subspan(1)) {
    const Node& node = *source.node;
    if (node.is("RestoreV2") && node.input(1).node->is("Const")) {
      const TensorView keys = node.input(1).node->attr("value").tensor();
      if (keys.shape().num_elements() != node.num_outputs()) continue;
      const std::string_view key = keys.strings()[source.index];
      table.checkpoint_keys.emplace_back(key);
      table.names.emplace_back(key.substr(0, std::min(key.find("/.ATTRIBUTES"), key.rfind('-'))));
    } else if (fill.attr("vocab_size").present()) {
      table.files.push_back(source);
    } else if (node.is("Const")) {
      table.constant_bytes += std::ssize(node.attr("value").bytes());
    }
  }
}

// Rewrites the ops on one handle. The op itself works on the last part, after the others, and so
// keeps its place among the effects.
class TableSplitter {
 public:
  TableSplitter(const std::string& name, std::span<const int> devices)
      : name_(name), devices_(devices) {}

  void split_uses(const Node& table, Value handle) {
    std::vector<Value> parts;
    for (size_t p = 0; p < devices_.size(); ++p) {
      Node* part = handle.node->graph().add_copy(table, table.name());
      part->set_attr("shared_name", attr::string(fmt::format("{}/part_{}", name_, p)));
      part->set_attr(kHolderAttr, attr::integer(devices_[p]));
      parts.push_back(part->output());
    }
    for (const Use use : uses_of(handle)) {
      Node& user = *use.user;
      if (has_regions(user) && use.input >= std::max(num_carried(user), 1)) {
        const int arg = use.input - operand_for_arg(user, 0);
        for (Function* region : regions_of(user)) split_uses(table, region->args()[arg]->output());
        use.redirect(parts[0]);
      } else if (has_trait(user, kLookupTable)) {
        split_op(user, parts, table.attr("value_shape").shape());
      } else {
        fail_at(user, "the table '{}' cannot be split, as its handle goes to this op", name_);
      }
    }
  }

 private:
  void split_op(Node& op, const std::vector<Value>& parts, const StaticShape& stated) {
    Builder b(op.graph(), op.name());
    b.set_origin(op.origin());
    const std::vector<int64_t> value_sizes = stated.dims.value_or(std::vector<int64_t>());
    const auto rows = [&](Value tensor, std::vector<int64_t> sizes) {
      sizes.insert(sizes.begin(), -1);
      return b.op("Reshape", {tensor, b.integers(sizes)});
    };
    const std::vector<Use> uses = data_uses(op);
    const std::vector<Value> given(op.inputs().begin(), op.inputs().end());
    std::vector<std::vector<Value>> operands = {parts};
    Value homes;
    const auto dealt = [&](Value tensor) {
      return b
          .node("DynamicPartition", {tensor, homes},
                {{"num_partitions", attr::integer(std::ssize(parts))}})
          ->outputs();
    };
    if (given.size() > 1) {
      homes = homes_of(b, rows(given[1], {}));
      operands.push_back(dealt(rows(given[1], {})));
    }
    const bool finds = given.size() > 2 && op.num_outputs() == 1;
    Value shape;
    if (finds) {
      const std::vector<Value> sizes = {b.op("Shape", {given[1]}), b.integers(value_sizes),
                                        b.integer(0)};
      shape = b.op("ConcatV2", sizes);
    }
    // A default may be one for all keys, or one for each.
    if (given.size() > 2)
      operands.push_back(
          dealt(rows(finds ? b.op("BroadcastTo", {given[2], shape}) : given[2], value_sizes)));
    const std::vector<Node*> copies = run_on_each(op, operands);
    for (const Value output : op.outputs()) {
      std::vector<Value> each =
          mapped(copies, [&](Node* copy) { return copy->output(output.index); });
      Value whole;
      if (finds) {
        std::vector<Value> places =
            dealt(b.op("Range", {b.integer(0), b.op("Size", {homes}), b.integer(1)}));
        places.insert(places.end(), each.begin(), each.end());
        whole =
            b.op("Reshape",
                 {b.op("DynamicStitch", places, {{"N", attr::integer(std::ssize(parts))}}), shape});
      } else if (op.num_outputs() == 1) {
        whole = b.op("AddN", each);
      } else {
        each.push_back(b.integer(0));
        whole = b.op("ConcatV2", each);
      }
      for (const Use use : uses) {
        if (use.value() == output) use.redirect(whole);
      }
    }
  }

  // python/graphshard/runtime/transfers.py deals keys out in the same way.
  Value homes_of(Builder& b, Value keys) const {
    const int64_t count = std::ssize(devices_);
    const Value homes =
        keys.type() == DataType::kString
            ? b.op("StringToHashBucketFast", {keys}, {{"num_buckets", attr::integer(count)}})
            : b.op("FloorMod", {keys, b.integer(count, keys.type())});
    return b.cast(homes, DataType::kInt32);
  }

  std::vector<Node*> run_on_each(Node& op, const std::vector<std::vector<Value>>& operands) const {
    const std::vector<Node*> earlier(op.controls().begin(), op.controls().end());
    op.remove_attr("_output_shapes");
    std::vector<Node*> copies;
    for (size_t p = 0; p < devices_.size(); ++p) {
      Node* copy = p + 1 == devices_.size() ? &op : op.graph().add_copy(op, op.name());
      copy->set_inputs(mapped(operands, [&](const std::vector<Value>& each) { return each[p]; }));
      copy->set_attr(kHolderAttr, attr::integer(devices_[p]));
      for (Node* control : earlier) copy->add_control(control);
      if (copy != &op) op.add_control(copy);
      copies.push_back(copy);
    }
    return copies;
  }

  const std::string& name_;
  std::span<const int> devices_;
};

}  // namespace

std::vector<Table> find_tables(const Program& program) {
  std::map<std::string, Table> tables;
  for (const Entry& entry : program.entries) {
    any_within(entry.function->body().nodes(), [&](Node& node) {
      if (!node.is_stateful() || node.num_outputs() != 1 || !node.has_attr("key_dtype"))
        return false;
      const std::string name = name_of(node);
      Table& table =
          tables.try_emplace(name, Table{{name, std::string(node.origin().node)}}).first->second;
      table.handles.push_back(&node);
      for (const Use use : data_uses(node)) {
        if (!entry.is_signature && has_trait(*use.user, kInitializes))
          note_contents(*use.user, table);
      }
      return false;
    });
  }
  return mapped(tables, [](const auto& named) { return named.second; });
}

void split_by_key(const Table& table, std::span<const int> devices) {
  for (Node* handle : table.handles) {
    // A dense table's checkpoint holds its buckets, which no set of smaller tables has.
    if (!is_one_of(handle->op(), std::array{"MutableHashTableV2", "MutableHashTableOfTensorsV2"}))
      fail("the table '{}' cannot be split: it is a {}, and only a MutableHashTable can be",
           table.names[0], handle->op());
    TableSplitter(table.names[0], devices).split_uses(*handle, handle->output());
    for (const Use use : filtered(handle->uses(), &Use::is_control)) {
      use.user->remove_control(handle);
      for (Node* earlier : handle->controls()) use.user->add_control(earlier);
    }
    handle->graph().remove(handle);
  }
}

}  // namespace graphshard
