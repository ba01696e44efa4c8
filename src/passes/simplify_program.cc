#include "ir/diagnostics.h"
#include "ops/description.h"
#include "passes/dead_values.h"
#include "passes/effect_order.h"
#include "passes/tidy.h"
#include "passes/variable_references.h"

namespace graphshard {
namespace {

bool only_forwards(const Node& node) {
  return has_trait(node, kForwards) && !node.has_attr(kMarkAttr) && !is_ref(node.input(0).type());
}

// One that is whole in any case. A larger one would pass a layout from one of its users to another.
bool is_small_constant(const Node& constant) {
  constexpr int64_t kLongestShape = 16;
  const TensorView tensor = constant.attr("value").tensor();
  const StaticShape shape = tensor.shape();
  if (!shape.is_fully_known() || byte_size(tensor.type()) == 0) return false;
  const bool holds_sizes = tensor.type() == DataType::kInt32 || tensor.type() == DataType::kInt64;
  return shape.dims->empty() ||
         (holds_sizes && shape.dims->size() == 1 && shape.num_elements() <= kLongestShape);
}

// Most of a model's constants are a few numbers, over and over.
class ConstantMerger {
 public:
  void visit(Node& node) {
    if (!node.is("Const") || node.shared_operation() == nullptr) return;
    const auto [first, is_new] = firsts_.try_emplace(node.shared_operation());
    if (is_new && is_small_constant(node)) first->second = &node;
    if (is_new || first->second == nullptr) return;
    while (!node.uses().empty()) {
      const Use use = node.uses().back();
      use.redirect(first->second->output());
    }
    node.graph().remove(&node);
  }

 private:
  absl::flat_hash_map<const Operation*, Node*> firsts_;
};

// Rewires the uses of each output that has a replacement.
void forward_outputs(Node& node, std::span<const Value> replacements) {
  for (const Use use : absl::InlinedVector<Use, 8>(node.uses().begin(), node.uses().end())) {
    if (use.is_control()) continue;
    const Value replacement = replacements[use.value().index];
    if (replacement) use.redirect(replacement);
  }
}

// An output that every region hands back as it came is just the operand.
void forward_unchanged_values(Node& owner) {
  const std::vector<Function*> regions = regions_of(owner);
  const std::vector<Node*>& first_args = regions[0]->args();
  std::vector<Value> replacements(owner.num_outputs());
  std::vector<int> outputs;
  std::vector<int> invariants;
  for (int i = 0; i < owner.num_outputs(); ++i) {
    const Node* source = regions[0]->results()[i]->input(0).node;
    auto arg = static_cast<size_t>(i);
    if (!owner.is(kLoopOp) && is_function_arg(*source)) {
      arg = std::ranges::find(first_args, source) - first_args.begin();
    }
    const bool is_unchanged = std::ranges::all_of(regions, [&](Function* region) {
      return arg < first_args.size() && region->results()[i]->input(0).node == region->args()[arg];
    });
    if (is_unchanged) replacements[i] = owner.input(operand_for_arg(owner, arg));
    (is_unchanged ? invariants : outputs).push_back(i);
  }
  forward_outputs(owner, replacements);
  if (!owner.is(kLoopOp)) return;
  for (int i = owner.num_outputs(); i < owner.num_inputs(); ++i) invariants.push_back(i);
  keep_region_values(owner, outputs, invariants);
}

class Simplifier {
 public:
  explicit Simplifier(Program& program) : program_(program) {}

  void run() {
    for (const Entry& entry : program_.entries) {
      const std::vector<Node*> nodes = region_order(*entry.function);
      forward_inner_identities(nodes);
      order_.note_needs(*entry.function, nodes);
      forward_identities(*entry.function, nodes);
      name_variables(*entry.function);
      remove_dead_values(*entry.function, [&](const Function& f) { return order_.effects(f); });
    }
    for (const Entry& entry : program_.entries) check_uses(*entry.function);
    spread_opacity();
    for (const Entry& entry : program_.entries) order_.link(*entry.function, program_.variables);
  }

 private:
  void forward_inner_identities(const std::vector<Node*>& nodes) {
    for (const Node* node : nodes) {
      for (Function* inner : regions_of(*node)) {
        const std::vector<Node*> inner_nodes = region_order(*inner);
        forward_inner_identities(inner_nodes);
        forward_identities(*inner, inner_nodes);
      }
    }
  }

  // Sources come first in `nodes`, so that each use is rewired once however long a chain is.
  void forward_identities(Function& region, const std::vector<Node*>& nodes) {
    order_.note_and_unlink(region, nodes);
    ConstantMerger constants;
    for (Node* node : nodes) {
      node->remove_attr(kVariableAttr);  // A number from the file means nothing here.
      constants.visit(*node);
      if (has_regions(*node)) forward_unchanged_values(*node);
      // What it prints is gathered, but what passes through it need not be.
      if (node->is("Print")) region.body().replace_uses(node->output(), node->input(0));
      if (!only_forwards(*node)) continue;
      // `embedding_lookup` may leave its device only on the Identity after its gather.
      if (Node& source = *node->input(0).node;
          traits_of(source).work == Work::kGathers && source.device().empty())
        source.set_device(node->device());
      forward_outputs(*node, node->inputs());
      region.body().remove(node);
    }
  }

  size_t number_variable(const Node& handle, std::string name) {
    if (const auto container = handle.attr("container").string(); !container.empty()) {
      name = fmt::format("{}/{}", container, name);
    }
    const StaticShape shape = handle.attr("shape").shape();
    const auto [entry, is_new] = numbers_.try_emplace(name, program_.variables.size());
    if (is_new) program_.variables.push_back({name, handle.attr("dtype").type(), shape, {name}});
    Variable& variable = program_.variables[entry->second];
    if (variable.shape != shape) variable.shape = {};
    return entry->second;
  }

  void name_variable(Node& handle) {
    const std::string_view shared_name = handle.attr("shared_name").string();
    if (shared_name == kAnonymousVariable || handle.has_attr(kVariableAttr)) return;
    const Operation* key = shared_name.empty() ? nullptr : handle.shared_operation();
    const size_t number = numbers_of_handles_.contains(key)
                              ? numbers_of_handles_.at(key)
                              : number_variable(handle, std::string(shared_name_of(handle)));
    if (key != nullptr) numbers_of_handles_[key] = number;
    std::vector<std::string>& names = program_.variables[number].names;
    if (names.back() != handle.origin().node) names.emplace_back(handle.origin().node);
    handle.set_attr(kVariableAttr, attr::integer(static_cast<int64_t>(number)));
  }

  void name_variables(Function& region) {
    const std::vector<Node*> nodes = region.body().nodes();
    for (Node* node : nodes) {
      if (node->is("VarHandleOp")) name_variable(*node);
    }
    for (const Node* owner : nodes) {
      for (Function* inner : regions_of(*owner)) {
        for (size_t i = num_carried(*owner); i < inner->args().size(); ++i) {
          const Node& source = *owner->input(operand_for_arg(*owner, i)).node;
          if (!source.has_attr(kVariableAttr)) continue;
          inner->body().replace_all_uses(inner->args()[i],
                                         inner->body().add_copy(source, source.name()));
        }
        name_variables(*inner);
      }
    }
  }

  void check_uses(Function& region) {
    for (const Node* node : region.body().nodes()) {
      if (has_trait(*node, kPlaceholder)) fail_at(*node, "it is needed, but nothing feeds it");
      if (node->signature() == nullptr && !is_function_result(*node)) {
        fail_at(*node,
                "it is needed, but neither TensorFlow nor the model gives this op's signature");
      }
      for (Function* inner : regions_of(*node)) check_uses(*inner);
      const int variable = variable_number(*node);
      if (variable < 0) continue;
      for (const Use use : node->uses()) {
        if (!uses_variables(declared_effect(*use.user)) || use.user->has_attr(kOnceAttr))
          program_.variables[variable].is_opaque = true;
        const int first = use.is_control() ? -1 : variable_number(*use.user->input(0).node);
        if (first >= 0 && first != variable) updated_together_.emplace_back(first, variable);
      }
    }
  }

  // One kernel updates a weight and its slots, so they lie on the first device all or none.
  void spread_opacity() {
    for (bool has_spread = true; std::exchange(has_spread, false);) {
      for (const auto& [weight, slot] : updated_together_) {
        bool& first = program_.variables[weight].is_opaque;
        bool& second = program_.variables[slot].is_opaque;
        if (first != second) has_spread = first = second = true;
      }
    }
  }

  Program& program_;
  EffectOrder order_;
  std::vector<std::pair<int, int>> updated_together_;
  absl::flat_hash_map<std::string, size_t> numbers_;
  absl::flat_hash_map<const Operation*, size_t> numbers_of_handles_;
};

}  // namespace

void simplify_program(Program& program) { Simplifier(program).run(); }

}  // namespace graphshard
