#pragma once

#include "sharding/training_state.h"

namespace graphshard {

// The lines of a layouts file by their kind, without their keywords. docs/sharding.md has the form.
struct LayoutsFile {
  struct Line {
    std::string text;
    int number = 0;
  };

  // `path` is for messages.
  static LayoutsFile parse(std::string_view text, std::string_view path);
  std::string to_text() const;
  // A --layout flag as a line that reads back the same.
  static Line rule_line(std::string_view flag);
  // `to_text`, and a last line with its checksum.
  std::string to_saved_text() const;
  // Whether --save-layouts wrote this, and no one has changed it since.
  static bool is_as_saved(std::string_view text);

  // Gives a UsageError of `action` the line's place.
  void read(const Line& line, const std::function<void(std::string_view)>& action) const;
  // The same, if the file has such a line.
  void read(const std::optional<Line>& line,
            const std::function<void(std::string_view)>& action) const {
    if (line) read(*line, action);
  }

  static constexpr int kNewestVersion = 3;

  std::string path = {};
  int version = kNewestVersion;
  Line mesh = {};
  StateSharding sharding = StateSharding::kNone;
  Line sharding_axes = {};
  std::vector<Line> rules = {};
  std::vector<Line> kept = {};
  std::vector<Line> ops = {};
  Line sequence_axes = {};
  std::optional<Line> micro_batches = {};
  std::optional<Line> recomputation = {};
  std::optional<Line> pipeline = {};
  std::optional<Line> interleaving = {};
  std::vector<Line> stages = {};
};

}  // namespace graphshard
