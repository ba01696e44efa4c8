#include "cli/command_line.h"

#include <CLI/CLI.hpp>
#include <iostream>

#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr int kBadModel = 1;
constexpr int kBadCommandLine = 2;

int complain(const std::string& message, int status) {
  std::cerr << "graphshard: " << message << '\n';
  return status;
}

}  // namespace

void Command::flag(const char* names, bool& into, const char* help) {
  app_->add_flag_callback(
      names, [&into] { into = true; }, help);
}

void Command::option(const char* names, const char* value, std::string& into, const char* help) {
  app_->add_option(names, into, help)->type_name(value);
}

void Command::integer_option(const char* names, const char* value, std::optional<int64_t>& into,
                             const char* help) {
  app_->add_option(names, into, help)->type_name(value);
}

void Command::required_option(const char* names, const char* value, std::string& into,
                              const char* help) {
  app_->add_option(names, into, help)->type_name(value)->required();
}

void Command::repeated(const char* names, const char* value, std::vector<std::string>& into,
                       const char* help) {
  // CLI11's own vectors would take a glob such as "[ab]" for a list.
  const auto keep = [&into](const CLI::results_t& given) {
    into = given;
    return true;
  };
  app_->add_option(names, keep, help)->type_name(value)->take_all();
}

void Command::list(const char* names, const char* value, std::vector<std::string>& into,
                   const char* help, bool keeps_empty_items) {
  const auto keep = [&into, keeps_empty_items](const CLI::results_t& given) {
    for (const std::string& items : given) {
      for (const std::string_view item : split(items, ',')) {
        if (keeps_empty_items || !trim(item).empty()) into.emplace_back(trim(item));
      }
    }
    return true;
  };
  app_->add_option(names, keep, help)->type_name(value)->take_all();
}

void Command::examples(const char* text) { app_->footer(std::string("Examples:") + text); }

void Command::shortcut(const char* names, const std::function<void()>& action, const char* help) {
  const auto run_and_stop = [action] {
    action();
    throw CLI::Success();
  };
  app_->add_flag_callback(names, run_and_stop, help);
}

int run_command_line(std::span<const CommandEntry> commands, int argc, char** argv) {
  CLI::App app("Splits a TensorFlow model across devices, for stock TensorFlow to run.",
               "graphshard");
  app.set_version_flag("--version", "graphshard " GRAPHSHARD_VERSION);
  Command(app).examples(R"(
  # See what a model holds, shard it over 8 devices, and check the result.
  graphshard inspect model/
  graphshard shard model/ -o sharded/ --mesh data=2,model=4 --layout 'l*_w1=_,model'
  graphshard verify model/ sharded/ --steps 3

Each command has a --help of its own.)");
  std::vector<std::string_view> names;
  std::unique_ptr<Command> chosen;
  for (const CommandEntry& entry : commands) {
    names.emplace_back(entry.name);
    CLI::App& subcommand = *app.add_subcommand(entry.name, entry.summary);
    if (argc < 2 || names.back() != argv[1]) continue;
    chosen = std::make_unique<Command>(subcommand);
    chosen->words().assign(argv + 1, argv + argc);
    entry.define(*chosen);
  }
  try {
    if (!chosen && argc > 1 && argv[1][0] != '-') {
      fail_usage("there is no command '{}'{}", argv[1], suggestion(argv[1], names));
    }
    if (chosen && chosen->passed_through() != nullptr) {
      chosen->passed_through()->assign(argv + 2, argv + argc);
    } else {
      app.parse(argc, argv);
    }
    if (!chosen) {
      std::cerr << app.help();
      return kBadCommandLine;
    }
    chosen->run();
    return 0;
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    return complain(printable(error.what()) + "; see --help", kBadCommandLine);
  } catch (const UsageError& error) {
    return complain(error.what(), kBadCommandLine);
  } catch (const Error& error) {
    return complain(error.what(), kBadModel);
  } catch (const std::exception& error) {
    return complain(printable(error.what()), kBadModel);
  }
}

}  // namespace graphshard
