#include "ir/node_writer.h"

#include <algorithm>

#include "ir/diagnostics.h"
#include "ir/module.h"

namespace graphshard {
namespace {

enum NodeField : uint8_t { kName = 1, kOp = 2, kInput = 3, kDevice = 4, kAttr = 5 };

size_t delimited_size(size_t length) {
  return 1 + (length < 0x80 ? 1 : protozero::length_of_varint(length)) + length;
}

size_t entry_size(const Attr& attr) {
  return delimited_size(attr.key.size()) + delimited_size(attr.value.bytes().size());
}

// Fills in a message whose size is known.
class Cursor {
 public:
  explicit Cursor(char* start) : at_(start) {}

  Cursor& head(uint8_t field, size_t length) {
    *at_++ = static_cast<char>(field << 3U | 2U);
    at_ += protozero::add_varint_to_buffer(at_, length);
    return *this;
  }
  Cursor& raw(std::string_view text) {
    at_ += text.copy(at_, text.size());
    return *this;
  }
  Cursor& bytes(uint8_t field, std::string_view text) { return head(field, text.size()).raw(text); }

 private:
  char* at_;
};

}  // namespace

void copy_fields_except(std::string_view message, std::initializer_list<uint32_t> rewritten,
                        WireWriter& out) {
  for (WireReader in(message); in.next();) {
    if (std::find(rewritten.begin(), rewritten.end(), in.field()) == rewritten.end()) {
      out.raw(in.whole_field());
    }
  }
}

void NodeWriter::write(const Node& node, uint32_t field, WireWriter& out) {
  if (node.is_untouched()) {
    out.bytes(field, node.source_bytes());
    return;
  }
  WireWriter others;
  if (node.may_have_other_fields())
    copy_fields_except(node.source_bytes(), {kName, kOp, kInput, kDevice, kAttr}, others);
  size_t size = delimited_size(node.name().size()) + delimited_size(node.op().size());
  input_endings_.clear();
  for (const Value input : node.inputs()) {
    input_endings_.push_back(ending(node, input));
    size += delimited_size(input.node->name().size() + input_endings_.back().size());
  }
  for (const Node* control : node.controls()) size += delimited_size(1 + control->name().size());
  if (!node.device().empty()) size += delimited_size(node.device().size());
  for (const Attr& attr : node.attrs()) size += delimited_size(entry_size(attr));

  Cursor at(out.blank(field, size + others.view().size()));
  at.bytes(kName, node.name()).bytes(kOp, node.op());
  for (size_t i = 0; i < input_endings_.size(); ++i) {
    const std::string_view source = node.inputs()[i].node->name();
    at.head(kInput, source.size() + input_endings_[i].size()).raw(source).raw(input_endings_[i]);
  }
  for (const Node* control : node.controls())
    at.head(kInput, 1 + control->name().size()).raw("^").raw(control->name());
  if (!node.device().empty()) at.bytes(kDevice, node.device());
  for (const Attr& attr : node.attrs())
    at.head(kAttr, entry_size(attr)).bytes(1, attr.key).bytes(2, attr.value.bytes());
  at.raw(others.view());
}

std::string NodeWriter::spelling(const Node& user, Value value) {
  return std::string(value.node->name()).append(ending(user, value));
}

std::string_view NodeWriter::ending(const Node& user, Value value) {
  const Node& source = *value.node;
  if (source.is_removed()) fail_at(user, "internal error: its input '{}' is gone", source.name());
  if (in_function_ ? source.is("_Arg") : value.index == 0) return {};
  // With one output of the signature, attrs make no difference.
  const OpSignature* op = in_function_ ? source.signature() : nullptr;
  const bool needs_attrs =
      in_function_ && (op == nullptr || (op->outputs.size() > 1 && !has_many_single_outputs(*op)));
  const void* kind = needs_attrs ? static_cast<const void*>(&source) : op;
  const auto known = endings_.find({kind, value.index});
  if (known != endings_.end()) return known->second;
  const std::string_view spelt = texts_.copy(spell_ending(value));
  return endings_[{kind, value.index}] = spelt;
}

std::string NodeWriter::spell_ending(Value value) {
  const Node& source = *value.node;
  const auto spell = [](std::string_view output, int index) {
    return std::string(":").append(output).append(":").append(std::to_string(index));
  };
  if (!in_function_) return ":" + std::to_string(value.index);
  const OpSignature* op = source.signature();
  if (op == nullptr) {
    const std::string_view seen =
        source.module().spelling_of_unknown_output(source.op(), value.index);
    if (seen.empty()) fail_at(source, "the op's signature is needed, but it is unknown");
    return std::string(":").append(seen);
  }
  int index = value.index;
  if (has_many_single_outputs(*op) && index < std::ssize(op->outputs))
    return spell(op->outputs[index].name, 0);
  for (const ArgSignature& arg : op->outputs) {
    if (&arg == &op->outputs.back() || index < source.arg_length(arg))
      return spell(arg.name, index);
    index -= source.arg_length(arg);
  }
  fail_at(source, "output {} is used, but there is none", value.index);
}

// A function may have thousands, and counting up to each would be quadratic.
bool NodeWriter::has_many_single_outputs(const OpSignature& op) {
  constexpr size_t kMany = 8;
  if (op.outputs.size() < kMany) return false;
  const auto [entry, is_new] = are_all_single_.try_emplace(&op);
  if (is_new) {
    entry->second = std::none_of(op.outputs.begin(), op.outputs.end(),
                                 [](const ArgSignature& arg) { return arg.is_list(); });
  }
  return entry->second;
}

}  // namespace graphshard
