#pragma once

#include <span>

#include "autoshard/search.h"
#include "cost/compared_plan.h"
#include "passes/pass_manager.h"
#include "sharding/import/user_layouts.h"

namespace graphshard {

// Settles the plan that the options ask for: as the user gave it, or by a search.
class Planner {
 public:
  // Reads the layouts file, and refuses options that make no sense.
  explicit Planner(const ShardOptions& options);

  const LayoutsFile& file() const { return file_; }
  // Before any search.
  const Mesh& mesh() const { return mesh_; }
  // The devices of one stage, which layouts split tensors over.
  const Mesh& stage_mesh() const { return stage_mesh_; }

  // `hardware` is needed only for a search, which keeps within its memory.
  Plan plan(Program& program, ProgramFacts& facts, std::span<const EntryPoint> entries,
            UserLayouts& user, const Target& target, const Hardware& hardware,
            const PassManager& passes);

  // For --save-layouts.
  const std::string& saved_text() const { return saved_text_; }
  // What the search chose, in the words of a layouts file.
  const std::vector<std::string>& chosen_lines() const { return chosen_lines_; }
  // One device and the standard plans that apply, after a search or if a report is asked for.
  const std::vector<ComparedPlan>& compared() const { return compared_; }

 private:
  const ShardOptions& options_;
  LayoutsFile file_;
  Mesh mesh_;
  StepPlan step_;
  Mesh stage_mesh_;
  std::string saved_text_;
  std::vector<std::string> chosen_lines_;
  std::vector<ComparedPlan> compared_;
};

}  // namespace graphshard
