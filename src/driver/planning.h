#pragma once

#include <span>

#include "autoshard/search.h"
#include "cost/compared_plan.h"
#include "passes/pass_manager.h"
#include "sharding/import/user_layouts.h"
#include "sharding/import/user_step.h"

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

  // A search keeps within the memory of `hardware`. If there are stages, each variable has one.
  Plan plan(Program& program, ProgramFacts& facts, std::span<const EntryPoint> entries,
            UserLayouts& user, const Target& target, const Hardware& hardware,
            const PassManager& passes);

  // After `plan`, for one that does not fit: the flags with which it would, or "".
  std::string flags_that_fit(ProgramFacts& facts) const;

  // For --save-layouts.
  const std::string& saved_text() const { return saved_text_; }
  // What the search chose, in the words of a layouts file.
  const std::vector<std::string>& chosen_lines() const { return chosen_lines_; }
  // One device and the standard plans that apply, after a search or if a report is asked for.
  const std::vector<ComparedPlan>& compared() const { return compared_; }

 private:
  OpenChoices open_choices(const Plan& plan, UserLayouts& user) const;
  Plan search(ProgramFacts& facts, const PassManager& passes);
  Plan complete(ProgramFacts& facts);

  const ShardOptions& options_;
  LayoutsFile file_;
  Mesh mesh_;
  UserStep user_step_;
  Mesh stage_mesh_;
  std::optional<SearchTask> task_;
  std::string saved_text_;
  std::vector<std::string> chosen_lines_;
  std::vector<ComparedPlan> compared_;
};

}  // namespace graphshard
