#include "model/edits/variable_sources.h"

#include "ir/builder.h"
#include "ir/diagnostics.h"
#include "ir/traversal.h"
#include "model/checkpoint_index.h"
#include "model/edits/default_saver.h"
#include "model/edits/initializers.h"
#include "model/edits/input_defaults.h"
#include "model/references.h"

namespace graphshard {
namespace {

absl::flat_hash_set<std::string> names_in_collection(const Model& model, std::string_view key) {
  absl::flat_hash_set<std::string> names;
  for (const VariableNames& listed : model.variables_in(key)) {
    if (const Value variable = model.module->graph().find_tensor(listed.handle))
      names.insert(resource_name(*variable.node));
  }
  return names;
}

// Whether it gives the variable a constant, as a metric's initialiser does.
bool assigns_constant(const Node& initializer) {
  if (initializer.num_inputs() < 2) return false;
  const Node& value = *skip_identities(initializer.input(1)).node;
  return value.is("Const") || (value.is("Fill") && value.input(1).node->is("Const"));
}

// The init op is named in one way only, whichever the model used.
void replace_init_op(Model& model, std::vector<Node*> steps) {
  Graph& graph = model.module->graph();
  std::erase(steps, nullptr);
  Node* init = graph.find_tensor(model.init_op()).node;
  if (!steps.empty() && steps != std::vector{init}) {
    init = Builder(graph).after(steps);
    init->rename("graphshard/init");
  }
  model.remove_signature(kInitSignature);
  if (init == nullptr) return;
  const std::string key(kInitSignature);
  model.add_signature({key, {}, {{key, {std::string(init->name())}}}});
}

// Decides, for each resource that the signatures need, between the checkpoint and an initialiser.
class ValueSources {
 public:
  ValueSources(Model& model, std::optional<ModelFormat> output_format)
      : model_(model),
        graph_(model.module->graph()),
        output_format_(output_format),
        has_checkpoint_(!model.checkpoint.empty()),
        is_saved_model_(model.format == ModelFormat::kSavedModel),
        own_init_(graph_.find_tensor(model.init_op()).node),
        saver_(model.saver ? model.saver : find_saver_nodes(graph_)),
        globals_(names_in_collection(model, "variables")),
        locals_(names_in_collection(model, "local_variables")),
        assets_(asset_tensors(model)),
        calls_(fed_tensors(model)),
        by_own_init_(assets_),
        by_steps_(assets_),
        index_(model),
        places_(model) {}

  void run() {
    if (saver_) by_restore_.add({graph_.find_tensor(saver_->restore_op).node});
    provide_for(calls_.add(signature_outputs(model_)));
    provide_for(by_own_init_.add({own_init_}));
    follow_steps();
    // What only a default needs may be missing: the caller must then give that input.
    is_optional_ = true;
    for (const InputDefaults& group : find_input_defaults(model_))
      provide_for(calls_.add(group.nodes));
    follow_steps();
    settle_saver();
    if (own_init_ != nullptr) steps_.push_back({own_init_, ""});
    replace_init_op(model_, order_initializers(steps_));
  }

 private:
  void provide_for(const std::vector<Node*>& resources) {
    for (Node* resource : resources) {
      if (needed_.insert(resource_name(*resource)).second) pending_.push_back(resource);
    }
  }

  // An initialiser may read other resources.
  void follow_steps() {
    while (!pending_.empty()) {
      for (Node* resource : std::exchange(pending_, {})) {
        const size_t first = steps_.size();
        is_variable_node(*resource) ? choose_for_variable(*resource) : initialize(*resource);
        for (size_t i = first; i < steps_.size(); ++i) provide_for(by_steps_.add({steps_[i].step}));
      }
    }
  }

  void choose_for_variable(Node& variable) {
    // A function's own variable gets its value from the model's functions.
    if (&variable.graph() != &graph_) return;
    const std::string name = resource_name(variable);
    const bool is_restored = by_restore_.has_resource(variable);
    if (locals_.contains(name) && !(is_restored && has_checkpoint_)) return initialize(variable);
    if (!has_checkpoint_) return choose_without_checkpoint(variable);
    if (is_restored) {
      restored_.push_back(&variable);
    } else if (is_saved_model_ && (saver_ || !globals_.contains(name))) {
      // No loader restores it, so the init op or a call sets it.
      if (!saver_ && places_.is_in_checkpoint(variable)) unsaved_.push_back(&variable);
    } else if (places_.is_in_checkpoint(variable)) {
      unsaved_.push_back(&variable);
    } else {
      choose_for_missing(variable);
    }
  }

  // The model's saver leaves it out on purpose. Without a saver, it may as well be a weight that a
  // wrong checkpoint lacks: the added saver then asks for it, and `check_checkpoint` tells.
  void choose_for_missing(Node& variable) {
    const std::vector<Node*> steps = index_.unlisted(variable);
    const bool may_be_local = globals_.empty() && !steps.empty() && assigns_constant(*steps[0]);
    if (!saver_ && !may_be_local) return unsaved_.push_back(&variable);
    if (!saver_ && first_missing_ == nullptr) first_missing_ = &variable;
    initialize(variable);
  }

  void choose_without_checkpoint(Node& variable) {
    if (is_saved_model_) {
      if (!output_format_ || (!model_.saver && globals_.empty())) return;
      fail(
          "the model's variables have no values: variables/variables.index is missing "
          "(--checkpoint names another checkpoint)");
    }
    if (!saver_) unsaved_.push_back(&variable);
    const size_t before = steps_.size();
    initialize(variable);
    if (steps_.size() == before && !by_own_init_.has_resource(variable) &&
        output_format_ == ModelFormat::kSavedModel && !is_optional_)
      fail_at(variable, "the variable has no initialiser: give its values with --checkpoint");
  }

  void initialize(const Node& resource) {
    // A loader runs a SavedModel's init op and nothing else.
    if (is_saved_model_ && own_init_ != nullptr) return;
    const bool is_variable = is_variable_node(resource);
    std::vector<Node*> steps = index_.listed(resource);
    if (steps.empty() && (is_variable || !has_checkpoint_ || !by_restore_.has_resource(resource))) {
      steps = index_.unlisted(resource);
      const auto is_run = [&](const Node* step) {
        return by_own_init_.has_visited(step) || (!is_variable && calls_.has_visited(step));
      };
      if (std::ranges::any_of(steps, is_run)) return;
      if (steps.size() > 1)
        return refuse(resource, fmt::format("it has several initialisers, such as '{}' and '{}'",
                                            steps[0]->name(), steps[1]->name()));
    }
    for (Node* step : steps) {
      if (by_own_init_.has_visited(step)) continue;
      ResourceWalk walk(assets_);
      walk.add({step});
      if (walk.unfed() == nullptr) {
        steps_.push_back({step, resource_name(resource)});
      } else if (!calls_.has_visited(step) && !is_variable) {
        refuse(resource, fmt::format("its initialiser '{}' needs the placeholder '{}'",
                                     step->name(), walk.unfed()->name()));
      }
    }
  }

  void refuse(const Node& resource, const std::string& reason) const {
    if (is_optional_ || !output_format_) return;
    fail_at(resource,
            "it cannot be initialised on loading, as {}. Name an initialiser with --target and its "
            "placeholders with --feed, or --feed the tensors that come from it",
            reason);
  }

  void settle_saver() {
    if (first_missing_ != nullptr && unsaved_.empty()) unsaved_.push_back(first_missing_);
    if (!unsaved_.empty()) {
      for (const Node* variable : restored_) {
        if (places_.is_in_checkpoint(*variable)) continue;
        fail_at(*unsaved_[0], "the checkpoint has it, but the model's saver does not restore it");
      }
      unsaved_.insert(unsaved_.end(), restored_.begin(), restored_.end());
      std::vector<Node*> variables;
      absl::flat_hash_set<const Node*> seen;
      for (Node* variable : unsaved_) {
        for (Node* part : places_.parts_with(*variable)) {
          if (seen.insert(part).second) variables.push_back(part);
        }
      }
      add_saver(model_, variables, places_);
    } else if (has_restored_resource()) {
      model_.saver = saver_;
    }
    // A loader would try to restore.
    if (!has_checkpoint_ && output_format_ == ModelFormat::kSavedModel) model_.saver.reset();
  }

  bool has_restored_resource() const {
    return std::ranges::any_of(
        needed_, [&](const std::string& name) { return by_restore_.has_resource(name); });
  }

  Model& model_;
  Graph& graph_;
  std::optional<ModelFormat> output_format_;
  bool has_checkpoint_;
  bool is_saved_model_;
  Node* own_init_;
  std::optional<Saver> saver_;
  absl::flat_hash_set<std::string> globals_;
  absl::flat_hash_set<std::string> locals_;
  absl::flat_hash_set<Value> assets_;
  ResourceWalk calls_;
  ResourceWalk by_own_init_;
  ResourceWalk by_steps_;
  ResourceWalk by_restore_;
  InitializerIndex index_;
  CheckpointPlaces places_;

  absl::flat_hash_set<std::string> needed_;
  std::vector<Node*> pending_;
  bool is_optional_ = false;
  std::vector<Initializer> steps_;
  std::vector<Node*> restored_;  // By the model's saver.
  std::vector<Node*> unsaved_;   // To be restored, though no saver does so yet.
  Node* first_missing_ = nullptr;
};

}  // namespace

void extend_init_op(Model& model, std::vector<Node*> steps) {
  steps.push_back(model.module->graph().find_tensor(model.init_op()).node);
  replace_init_op(model, std::move(steps));
}

void provide_for_variables(Model& model, std::optional<ModelFormat> output_format) {
  if (is_v1_checkpoint(model.checkpoint) || model.format != ModelFormat::kSavedModel)
    update_restore_ops(model.module->graph());
  // Such a model says all that a loader must do.
  if (model.format == ModelFormat::kSavedModel && model.saver &&
      (!model.checkpoint.empty() || model.initializes_itself) && !model.init_op().empty())
    return extend_init_op(model, {});
  ValueSources(model, output_format).run();
}

}  // namespace graphshard
