#include "backend/tensorflow/replica_group.h"

namespace graphshard {
namespace {

constexpr int64_t kLargestPackedBytes = 256 << 10;

// Of `count` bundles in a row, the tensors at one position.
std::vector<Value> across(const std::vector<Value>& values, size_t count, size_t position) {
  std::vector<Value> picked;
  for (size_t i = position; i < values.size(); i += values.size() / count)
    picked.push_back(values[i]);
  return picked;
}

}  // namespace

Value combine(Builder& b, std::vector<Value> terms, Reduction reduction) {
  if (reduction == Reduction::kAdd) return b.op("AddN", terms);
  constexpr std::array<std::string_view, 7> kOps = {"",        "",           "Mul",      "Minimum",
                                                    "Maximum", "LogicalAnd", "LogicalOr"};
  Value all = terms[0];
  for (size_t i = 1; i < terms.size(); ++i)
    all = b.op(kOps[static_cast<size_t>(reduction)], {all, terms[i]});
  return all;
}

Value concatenate(Builder& b, std::vector<Value> pieces, int64_t dimension) {
  if (pieces.size() == 1) return pieces[0];
  pieces.push_back(b.integer(dimension));
  return b.op("ConcatV2", pieces);
}

std::vector<Value> cut(Builder& b, Value tensor, Value sizes, int64_t dimension, size_t count) {
  // SplitV has no kernel for these two.
  if (const std::string type = type_name(tensor.type()); type == "qint8" || type == "qint32") {
    const DataType plain = type == "qint8" ? DataType::kInt8 : DataType::kInt32;
    std::vector<Value> pieces = cut(b, b.bitcast(tensor, plain), sizes, dimension, count);
    for (Value& piece : pieces) piece = b.bitcast(piece, tensor.type());
    return pieces;
  }
  return b
      .node("SplitV", {tensor, sizes, b.integer(dimension)},
            {{"num_split", attr::integer(static_cast<int64_t>(count))}})
      ->outputs();
}

std::vector<Bundle> unflatten(const std::vector<Value>& values, size_t count) {
  std::vector<Bundle> bundles(count);
  for (size_t i = 0; i < values.size(); ++i)
    bundles[i / (values.size() / count)].push_back(values[i]);
  return bundles;
}

ReplicaGroup::ReplicaGroup(std::span<Node* const> collectives,
                           const std::vector<std::vector<PerDevice>>& operands,
                           const std::vector<int>& devices, const Target& target,
                           FunctionLibrary& library, Builder& builder)
    : nodes_(collectives),
      operands_(operands),
      devices_(devices),
      target_(target),
      library_(library),
      builder_(builder),
      description_(fmt::format("{} {}", collectives[0]->op(), devices.size())) {
  std::map<std::tuple<DataType, Reduction, size_t>, size_t> buffers;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const Node& node = *nodes_[i];
    const bool is_small = node.attr(kBytesAttr).integer() <= kLargestPackedBytes;
    const auto [buffer, is_new] = buffers.try_emplace(
        {node.input(0).type(), reduction_of(node), is_small ? 0 : i + 1}, buffers.size());
    if (is_new) {
      buffer_members_.emplace_back();
      buffer_reductions_.push_back(reduction_of(node));
    }
    buffer_members_[buffer->second].push_back(i);
    description_ +=
        fmt::format(" {},{},{},{}", buffer->second, node.attr("reduction").integer(),
                    node.attr("dimension").integer(), node.attr("joined_dimension").integer());
  }
}

Bundle ReplicaGroup::operand(int place, int index) const {
  return mapped(operands_, [&](const auto& operand) { return operand[index][devices_[place]]; });
}

std::vector<Reduction> ReplicaGroup::reductions() const {
  return mapped(nodes_, [](const Node* node) { return reduction_of(*node); });
}

std::vector<Value> ReplicaGroup::run(int place, std::string_view step,
                                     const std::vector<Bundle>& inputs, const Body& body) const {
  std::vector<Value> flat;
  for (const Bundle& bundle : inputs) flat.insert(flat.end(), bundle.begin(), bundle.end());
  const std::string key = fmt::format("{} {} {} {}", step, inputs.size(), description_,
                                      attr::types(types_of(flat)).bytes);
  Function& function = library_.shared(key, "exchange", [&](Function& f) {
    const Bundle args = mapped(flat, [&](Value input) { return add_input(f, input.type()); });
    Builder inner(f.body());
    for (const Value output : body(inner, args)) add_output(f, output);
  });
  Builder builder = on(place);
  return library_.call(builder, function, flat)->outputs();
}

Bundle ReplicaGroup::reduce(int place, const std::vector<Bundle>& terms,
                            const std::vector<Reduction>& reductions) const {
  if (terms.size() == 1) return terms[0];
  return run(place, "reduce", terms, [&](Builder& b, const std::vector<Value>& args) {
    Bundle reduced;
    for (size_t i = 0; i < reductions.size(); ++i)
      reduced.push_back(combine(b, across(args, terms.size(), i), reductions[i]));
    return reduced;
  });
}

Bundle ReplicaGroup::join(int place, const std::vector<Bundle>& pieces,
                          std::string_view attr) const {
  const auto body = [&](Builder& b, const std::vector<Value>& args) {
    Bundle joined;
    for (size_t i = 0; i < pieces[0].size(); ++i) {
      joined.push_back(concatenate(b, across(args, pieces.size(), i),
                                   attr.empty() ? 0 : nodes_[i]->attr(attr).integer()));
    }
    return joined;
  };
  return run(place, fmt::format("join {}", attr), pieces, body);
}

std::vector<Bundle> ReplicaGroup::scatter(int place, const Bundle& whole) const {
  const size_t count = whole.size();
  const auto body = [&](Builder& b, const std::vector<Value>& args) {
    std::vector<Value> outputs(count * devices_.size());
    for (size_t i = 0; i < count; ++i) {
      const std::vector<Value> pieces =
          cut(b, args[i], args[count + i], nodes_[i]->attr("dimension").integer(), devices_.size());
      for (size_t to = 0; to < pieces.size(); ++to) outputs[to * count + i] = pieces[to];
    }
    return outputs;
  };
  return unflatten(run(place, "scatter", {whole, operand(place, 1)}, body), devices_.size());
}

Packed ReplicaGroup::pack(int place, const Bundle& tensors) const {
  const auto body = [&](Builder& b, const std::vector<Value>& args) {
    std::vector<Value> outputs;
    const Value flat_shape = b.integers({-1});
    for (const std::vector<size_t>& members : buffer_members_) {
      const auto flatten = [&](size_t i) { return b.op("Reshape", {args[i], flat_shape}); };
      outputs.push_back(concatenate(b, mapped(members, flatten), 0));
    }
    for (const Value arg : args)
      outputs.push_back(b.op("Shape", {arg}, {{"out_type", attr::type(DataType::kInt32)}}));
    return outputs;
  };
  const std::vector<Value> outputs = run(place, "pack", {tensors}, body);
  const auto shapes = outputs.begin() + std::ssize(buffer_members_);
  return {{outputs.begin(), shapes}, {shapes, outputs.end()}};
}

Bundle ReplicaGroup::unpack(int place, const Packed& packed) const {
  const auto body = [&](Builder& b, const std::vector<Value>& args) {
    const std::span<const Value> shapes = std::span(args).subspan(buffer_members_.size());
    Bundle tensors(shapes.size());
    for (size_t k = 0; k < buffer_members_.size(); ++k) {
      const std::vector<size_t>& members = buffer_members_[k];
      std::vector<Value> flat = {args[k]};
      if (members.size() > 1) {
        const auto size_of = [&](size_t i) {
          return b.op("Prod", {b.cast(shapes[i], DataType::kInt64), b.integer(0)});
        };
        flat = cut(b, args[k], b.op("Pack", mapped(members, size_of)), 0, members.size());
      }
      for (size_t m = 0; m < members.size(); ++m)
        tensors[members[m]] = b.op("Reshape", {flat[m], shapes[members[m]]});
    }
    return tensors;
  };
  return run(place, "unpack", {packed.buffers, packed.shapes}, body);
}

}  // namespace graphshard
