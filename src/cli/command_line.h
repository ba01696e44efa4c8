// A front for CLI11, which is slow to compile and so is included in one file only.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming): the name is CLI11's.
class App;
}

namespace graphshard {

// One command's arguments. `names` is as in "-o,--output"; `value` names the value in the help.
class Command {
 public:
  explicit Command(CLI::App& app) : app_(&app) {}

  // Somewhere to parse into, which lives until the command has run.
  template <typename Arguments>
  Arguments& make_arguments() {
    const auto arguments = std::make_shared<Arguments>();
    owned_.push_back(arguments);
    return *arguments;
  }

  void flag(const char* names, bool& into, const char* help);
  void option(const char* names, const char* value, std::string& into, const char* help);
  void integer_option(const char* names, const char* value, std::optional<int64_t>& into,
                      const char* help);
  void required_option(const char* names, const char* value, std::string& into, const char* help);
  // May be given many times, with one value each time.
  void repeated(const char* names, const char* value, std::vector<std::string>& into,
                const char* help);
  // The same, and each value is split at commas.
  void list(const char* names, const char* value, std::vector<std::string>& into, const char* help,
            bool keeps_empty_items = false);
  // Command lines for the end of --help, each after a line that says what it does.
  void examples(const char* text);
  // A flag that runs `action` instead of the command, as --help does.
  void shortcut(const char* names, const std::function<void()>& action, const char* help);
  // Takes every argument as it is, --help too, for another program to parse.
  void pass_through(std::vector<std::string>& into) { passed_through_ = &into; }
  std::vector<std::string>* passed_through() const { return passed_through_; }
  // The command line as it was given, after the program's name.
  std::vector<std::string>& words() { return words_; }

  // `action` may raise Error (exit status 1) or UsageError (2).
  void on_run(std::function<void()> action) { action_ = std::move(action); }
  void run() const { action_(); }

 private:
  CLI::App* app_;
  std::vector<std::shared_ptr<void>> owned_;
  std::function<void()> action_;
  std::vector<std::string>* passed_through_ = nullptr;
  std::vector<std::string> words_;
};

struct CommandEntry {
  const char* name;
  const char* summary;
  void (*define)(Command&);
};

// Runs the command that the arguments name, prints any error, and returns the exit status.
int run_command_line(std::span<const CommandEntry> commands, int argc, char** argv);

}  // namespace graphshard
