// A change to a message's bytes mostly breaks the lengths around it, and is refused at once.
#include <vector>

#include "harness.h"
#include "support/wire.h"

namespace graphshard {
namespace {

// With their tags; none if the bytes are no message.
std::vector<std::string> fields_of(std::string_view message) {
  std::vector<std::string> fields;
  const bool is_message = accepts([&] {
    for (WireReader in(message); in.next();) fields.emplace_back(in.whole_field());
  });
  return is_message ? fields : std::vector<std::string>();
}

std::string mutate_field(const std::string& field, std::minstd_rand& random) {
  WireReader in(field);
  in.next();
  if (!in.is_delimited()) return mutate_bytes(field);
  return WireWriter().bytes(in.field(), mutate_message(in.bytes(), random)).take();
}

}  // namespace

std::string mutate_message(std::string_view message, std::minstd_rand& random) {
  constexpr unsigned kChoices = 24;  // Most of them lead deeper.
  constexpr unsigned kHighestField = 20;
  std::vector<std::string> fields = fields_of(message);
  const auto choice = random() % kChoices;
  if (fields.empty() || choice == 0) return mutate_bytes(message);
  std::string& field = fields[random() % fields.size()];
  std::string& other = fields[random() % fields.size()];
  const auto number = static_cast<uint32_t>(1 + random() % kHighestField);
  if (choice == 1) {
    field.clear();
  } else if (choice == 2) {
    field += mutate_field(other, random);
  } else if (choice == 3) {
    std::swap(field, other);
  } else if (choice == 4) {
    field += WireWriter().bytes(number, random() % 2 == 0 ? other : "").view();
  } else if (choice == 5) {
    field += WireWriter().integer(number, static_cast<int64_t>(random() % 32) - 2).view();
  } else {
    field = mutate_field(field, random);
  }
  std::string changed;
  for (const std::string& each : fields) changed += each;
  return changed;
}

}  // namespace graphshard
