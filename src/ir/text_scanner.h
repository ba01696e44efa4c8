// The tokens of the `.gs` text form.
#pragma once

#include <string>
#include <string_view>

namespace graphshard {

// Reads one line. Spaces between tokens are skipped, and `#` begins a comment.
class TextScanner {
 public:
  explicit TextScanner(std::string_view line) : rest_(line) {}

  // The next character, or 0 at the end of the line.
  char peek();
  bool at_end() { return peek() == 0; }
  bool accept(char symbol);
  void require(char symbol);
  // A whole word that is not the key of a `key=value`.
  bool accept_keyword(std::string_view keyword);

  // Letters, digits, `_./>+-` and any of `also`; may be empty.
  std::string_view word(std::string_view also = "");
  // A word, or any text in quotes.
  std::string name(std::string_view also = "");
  std::string quoted();
  std::string base64();

  // Items with commas between them, up to and including `close`.
  template <typename ReadItem>
  void list_until(char close, ReadItem read_item) {
    if (accept(close)) return;
    do {
      read_item();
    } while (accept(','));
    require(close);
  }

  [[noreturn]] void fail_expecting(std::string_view what);

 private:
  std::string_view rest_;
};

// The inverses of `quoted`, `name` and `base64`.
std::string print_quoted(std::string_view text);
std::string print_name(std::string_view name, std::string_view also = "");
std::string print_base64(std::string_view bytes);

}  // namespace graphshard
