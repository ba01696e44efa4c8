#include "emit/segments.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>

#include "emit/schedule.h"

namespace graphshard {
namespace {

template <typename Number>
std::string_view bytes_of(const Number* first, size_t count = 1) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer's own bytes are meant.
  return {reinterpret_cast<const char*>(first), count * sizeof(Number)};
}

void append_text(std::vector<char>& form, std::string_view text) {
  constexpr size_t kLongestCompared = 4096;
  const auto size = static_cast<uint32_t>(text.size());
  const char* const address = text.data();
  // A large constant is equal only to itself, and its pages stay unread.
  for (const std::string_view part :
       {bytes_of(&size), size <= kLongestCompared ? text : bytes_of(&address)})
    form.insert(form.end(), part.begin(), part.end());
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

uint32_t SegmentReader::form_of(const Node& node) {
  uint32_t& form = notes_[node.id()].form;
  if (form != 0) return form;
  op_spelling_.clear();
  append_text(op_spelling_, node.op());
  for (const Attr& attr : node.attrs()) {
    append_text(op_spelling_, attr.key);
    append_text(op_spelling_, attr.value.bytes());
  }
  return form = number_of({op_spelling_.data(), op_spelling_.size()});
}

// `detail` is a type or the number of an output.
void SegmentReader::spell(Token token, uint32_t number, uint32_t detail) {
  spelling_.push_back(uint64_t{number} << 32U | detail << 3U | static_cast<uint32_t>(token));
}

void SegmentReader::read_input(Value input, Segment& segment) {
  const Node& source = *input.node;
  if (const Note* member = as_member(source))
    return spell(Token::kMember, member->place, input.index);
  const bool is_made_here = is_remade(source);
  if (is_made_here && source.is("Const")) return spell(Token::kConstant, form_of(source));
  const bool is_handle = is_made_here && source.is("VarHandleOp");
  const auto [entry, is_new] = operand_numbers_.try_emplace(
      input, is_handle ? segment.handles.size() : segment.inputs.size());
  if (is_new) is_handle ? segment.handles.push_back(input.node) : segment.inputs.push_back(input);
  if (is_handle) return spell(Token::kHandle, entry->second);
  spell(Token::kInput, entry->second, static_cast<uint32_t>(input.type()));
}

void SegmentReader::read_uses(Node& member, Segment& segment) {
  absl::InlinedVector<int, 4> leaving;
  for (const Use use : member.uses()) {
    if (as_member(*use.user) == nullptr)
      leaving.push_back(use.is_control() ? -1 : use.user->inputs()[use.input].index);
  }
  std::sort(leaving.begin(), leaving.end());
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
    note = {note.form, reading_, place};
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
