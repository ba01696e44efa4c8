// Devices that hold copies of a variable must all read and write it in the same order, even where
// the model leaves that order open. So a Program's side effects are put in one sequence.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/container/inlined_vector.h>

#include <memory>
#include <vector>

#include "analysis/program.h"
#include "analysis/result_sets.h"

namespace graphshard {

class EffectOrder {
 public:
  // Notes an order of the region's stateful nodes that its edges allow, reads as early as they can
  // be, and then removes all control edges. The regions inside it must have been noted.
  void note_and_unlink(Function& region, const std::vector<Node*>& needed);
  // Before that, for an entry: notes which results bring which effects about. To move a seeded
  // random op on counts as one.
  void note_needs(Function& entry, const std::vector<Node*>& order);

  // The noted nodes that must run, whether or not their results are used.
  std::vector<Node*> effects(const Function& region) const;

  // Adds the fewest control edges that keep the noted order, here and in the regions inside, and
  // merges the reads of a variable that no write separates. No edge makes a result bring about an
  // effect that it did not. Variables must have been named.
  void link(Function& region, const std::vector<Variable>& variables, bool is_branch = false);

 private:
  struct Footprint {
    using Variables = absl::InlinedVector<int64_t, 2>;

    void add(const Footprint& other);
    // Sorts the variables, and leaves each once.
    void settle();

    Variables reads;
    Variables writes;
    bool has_other_effect = false;
  };

  // Of a node that is among the ordered ones.
  bool has_effect(const Node& node) const;
  ResultSets& sets_of(Function& region);
  ResultSets::Set results_allowing(const Node& node) const;
  bool writes(const Node& node) const;
  void note_guards(const std::vector<Node*>& order, ResultSets& sets,
                   const std::vector<ResultSets::Set>& needs) const;
  void keep_draws(Node& node, int output);
  void note_awaited_draws(const std::vector<Node*>& needed);
  void note_partly_awaited_draws(const std::vector<Node*>& order, ResultSets& sets,
                                 const std::vector<ResultSets::Set>& needs);
  void note_epochs(const std::vector<Node*>& order);
  Footprint footprint_of(Node& node, const std::vector<Variable>& variables);

  absl::flat_hash_map<const Function*, std::vector<Node*>> sequences_;
  // For nodes of entries: the results that need all effects up to the node, unless all results do.
  absl::flat_hash_map<const Node*, ResultSets::Set> allowed_by_;
  absl::flat_hash_map<const Function*, std::unique_ptr<ResultSets>> sets_;
  absl::flat_hash_map<const Function*, std::vector<Node*>> seeded_draws_;
  absl::flat_hash_map<const Function*, bool> has_effects_;
  absl::flat_hash_set<const Function*> writing_regions_;
  absl::flat_hash_map<const Function*, Footprint> footprints_;
};

}  // namespace graphshard
