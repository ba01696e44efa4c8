#pragma once

#include "model/edits/entry_points.h"
#include "sharding/import/graph_layouts.h"
#include "sharding/layout_rules.h"
#include "sharding/layouts_file.h"
#include "sharding/op_rules.h"

namespace graphshard {

// Finds what the user's patterns name in a program.
class UserLayouts {
 public:
  // Reads the rules; bad ones are a UsageError.
  UserLayouts(const ShardOptions& options, const LayoutsFile& file, const Mesh& mesh);

  // The layouts that the model states. The user's win over them.
  GraphLayouts& in_graph() { return in_graph_; }

  // Before the program is simplified: puts a marked Identity after each tensor that a layout or
  // --print names, so that it outlasts the forwarding of identities.
  void mark_tensors(Program& program, std::span<const EntryPoint> entries);

  // Whether a rule splits the variable.
  bool splits(Program& program, int variable);

  GivenLayouts resolve(Program& program, ProgramFacts& facts, std::span<const EntryPoint> entries);
  // After `resolve`.
  UpdateRequest update_request(const Program& program) const;
  StateSharding asked_sharding() const { return update_.sharding; }
  std::vector<std::string> rule_texts() const { return rules_.texts(); }

  // Adds them to the variables' names.
  void add_checkpoint_keys(Program& program);
  // Along which a hash table of these names is split.
  AxisList axes_for_table(std::span<const std::string> names);

 private:
  LayoutSource source_of(int rule) const {
    return {LayoutSource::Kind::kRule, rules_.text_of(rule)};
  }
  // The rule for a variable, or -1.
  int rule_for(Program& program, int variable);
  void mark_region(Function& region, std::vector<std::string>& seen);
  void resolve_marks(const Entry& entry, const ProgramFacts& facts, GivenLayouts& given);
  void resolve_variables(Program& program, const ProgramFacts& facts,
                         std::span<const EntryPoint> entries, GivenLayouts& given);

  const Mesh& mesh_;
  GraphLayouts in_graph_;
  LayoutRules rules_;
  LayoutRules prints_;
  bool has_prints_;
  bool has_checkpoint_keys_ = false;
  OpRules ops_;
  UpdateRequest update_;
  AxisList sequence_axes_;
  std::vector<NamePattern> kept_;
};

}  // namespace graphshard
