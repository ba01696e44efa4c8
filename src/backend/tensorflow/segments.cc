#include "backend/tensorflow/segments.h"

#include "local/devices.h"
#include "local/schedule.h"

namespace graphshard {
namespace {

template <typename Number>
std::string_view bytes_of(const Number* first, size_t count = 1) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer's own bytes are meant.
  return {reinterpret_cast<const char*>(first), count * sizeof(Number)};
}

void append_text(std::string& form, std::string_view text) {
  constexpr size_t kLongestCompared = 4096;
  const auto size = static_cast<uint32_t>(text.size());
  const char* const address = text.data();
  // A large constant is equal only to itself, and its pages stay unread.
  form.append(bytes_of(&size)).append(size <= kLongestCompared ? text : bytes_of(&address));
}

}  // namespace

const SegmentReader::Note* SegmentReader::as_member(const Node& node) const {
  const Note& note = notes_[node.id()];
  return note.reading == reading_ ? &note : nullptr;
}

uint32_t SegmentReader::number_of(std::string_view form) {
  const absl::string_view key(form.data(), form.size());
  return forms_.try_emplace(key, forms_.size() + 1).first->second;
}

uint32_t SegmentReader::spelt_form(const Node& node) {
  std::string form;
  append_text(form, node.op());
  for (const Attr& attr : node.attrs()) {
    if (attr.key == kDevicesAttr) continue;  // Stages may share a function.
    append_text(form, attr.key);
    append_text(form, attr.value.bytes());
  }
  return number_of(form);
}

uint32_t SegmentReader::form_of(const Node& node) {
  uint32_t& form = notes_[node.id()].form;
  if (form != 0) return form;
  if (node.shared_operation() == nullptr) return form = spelt_form(node);
  uint32_t& known = operation_forms_[node.shared_operation()];
  if (known == 0) known = spelt_form(node);
  return form = known;
}

SegmentReader::Token SegmentReader::as_operand(const Node& node) {
  std::optional<Token>& token = notes_[node.id()].as_operand;
  if (token) return *token;
  if (node.is(kShardIndexOp) || !is_rematerialized(node)) return token.emplace(Token::kInput);
  return token.emplace(node.is("Const") ? Token::kConstant : Token::kHandle);
}

// `detail` is a type or the number of an output.
void SegmentReader::spell(Token token, uint32_t number, uint32_t detail) {
  spelling_.push_back(uint64_t{number} << 32U | detail << 3U | static_cast<uint32_t>(token));
}

void SegmentReader::read_input(Value input, Segment& segment) {
  const Node& source = *input.node;
  if (const Note* member = as_member(source))
    return spell(Token::kMember, member->place, input.index);
  const Token token = as_operand(source);
  if (token == Token::kConstant) return spell(token, form_of(source));
  const bool is_handle = token == Token::kHandle;
  const auto [entry, is_new] = operand_numbers_.try_emplace(
      input, is_handle ? segment.handles.size() : segment.inputs.size());
  if (is_new) is_handle ? segment.handles.push_back(input.node) : segment.inputs.push_back(input);
  spell(token, entry->second, is_handle ? 0 : static_cast<uint32_t>(input.type()));
}

void SegmentReader::read_uses(Node& member, Segment& segment) {
  absl::InlinedVector<int, 4> leaving;
  for (const Use use : member.uses()) {
    if (as_member(*use.user) == nullptr)
      leaving.push_back(use.is_control() ? -1 : use.value().index);
  }
  if (leaving.empty()) return;
  std::ranges::sort(leaving);
  leaving.erase(std::unique(leaving.begin(), leaving.end()), leaving.end());
  for (const int index : leaving) {
    index < 0 ? segment.effects.push_back(&member) : segment.outputs.push_back({&member, index});
    spell(Token::kLeaving, index + 1);
  }
}

Segment SegmentReader::read(std::span<Node* const> members) {
  ++reading_;
  operand_numbers_.clear();
  spelling_.clear();
  for (uint32_t place = 0; place < members.size(); ++place) {
    Note& note = notes_[members[place]->id()];
    note.reading = reading_;
    note.place = place;
  }
  Segment segment{members};
  for (Node* node : members) {
    spell(Token::kOp, form_of(*node));
    for (const Value input : node->inputs()) read_input(input, segment);
    for (Node* control : node->controls()) {
      const Note* member = as_member(*control);
      member != nullptr ? spell(Token::kControl, member->place)
                        : segment.waits_for.push_back(control);
    }
    read_uses(*node, segment);
  }
  segment.form = number_of(bytes_of(spelling_.data(), spelling_.size()));
  return segment;
}

}  // namespace graphshard
