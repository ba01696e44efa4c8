#include "backend/tensorflow/output_model.h"

#include <map>

#include "backend/tensorflow/admin_signatures.h"
#include "backend/tensorflow/collective_ops.h"
#include "backend/tensorflow/device_check.h"
#include "backend/tensorflow/emitter.h"
#include "ir/call_graph.h"
#include "model/edits/input_defaults.h"
#include "model/edits/output_marks.h"

namespace graphshard {
namespace {

// The top-level nodes that callers name.
class NamedNodes {
 public:
  NamedNodes(Module& output, const Target& target) : builder_(output.graph(), "", target.host) {}

  Value input(const EntryPoint::Input& input) {
    const Value fed = input.feed.tensor;
    Value& made = inputs_[fed];
    if (!made) made = make_input(input);
    *input.name = made.name();
    return made;
  }

  // Outputs of one node stay outputs of one node. Their names are taken before any others.
  void reserve_outputs(const EntryPoint& entry) {
    for (const EntryPoint::Output& output : entry.outputs) {
      Node*& made = outputs_[{&entry, output.fetch.node}];
      if (made == nullptr) made = builder_.named(output.fetch.node->name(), "NoOp", {});
    }
  }

  void connect_outputs(const EntryPoint& entry, const EmittedEntry& emitted,
                       const std::vector<StaticShape>& shapes) {
    std::map<uint32_t, std::pair<Node*, std::vector<size_t>>> results_of_node;
    for (size_t i = 0; i < entry.outputs.size(); ++i) {
      const auto [fetch, name] = entry.outputs[i];
      Node* made = outputs_.at({&entry, fetch.node});
      for (Node* effect : emitted.effects[i]) made->add_control(effect);
      *name = fetch.index == kRunOnly ? std::string(made->name()) : Value{made, fetch.index}.name();
      if (fetch.index == kRunOnly) continue;
      auto& [node, results] = results_of_node[made->id()];
      node = made;
      // An output that nothing fetches still needs a tensor in its place.
      results.resize(std::max<size_t>(results.size(), fetch.index + 1), i);
      results[fetch.index] = i;
    }
    for (const auto& [id, group] : results_of_node) {
      Node* made = group.first;
      std::vector<StaticShape> noted;
      made->set_op(group.second.size() == 1 ? "Identity" : "IdentityN");
      for (const size_t i : group.second) {
        made->add_input(emitted.results[i]);
        noted.push_back(shapes[i]);
      }
      infer_attrs_from_inputs(*made);
      made->set_attr("_output_shapes", attr::shapes(noted));
    }
  }

 private:
  // A constant that may be fed, such as an asset's path, keeps its value for when it is not.
  Value make_input(const EntryPoint::Input& input) {
    const Node& original = *input.feed.tensor.node;
    const Node* constant = input.default_value;
    const NewAttrs attrs = {{"dtype", attr::type(without_ref(input.feed.tensor.type()))},
                            {"shape", attr::shape(input.feed.shape)}};
    if (constant == nullptr)
      return builder_.named(original.name(), "Placeholder", {}, attrs)->output();
    const std::string name = constant == &original ? std::string(original.name())
                                                   : fmt::format("{}/default", original.name());
    Node* value = builder_.named(name, "Const", {}, {attrs[0]});
    value->set_attr("value", constant->attr("value"));
    if (constant == &original) return value->output();
    return builder_.named(original.name(), "PlaceholderWithDefault", {value->output()}, attrs)
        ->output();
  }

  Builder builder_;
  absl::flat_hash_map<Value, Value> inputs_;
  absl::flat_hash_map<std::pair<const EntryPoint*, const Node*>, Node*> outputs_;
};

// Each entry has its own copy of such an iterator, and no name can make them one.
void merge_one_shot_iterators(Graph& output) {
  absl::flat_hash_map<std::string_view, Node*> firsts;
  for (Node* node : output.nodes()) {
    if (!node->is("OneShotIterator") || !node->origin().function.empty()) continue;
    // What follows it must still wait for what it did.
    for (const Use use : std::vector(node->uses().begin(), node->uses().end())) {
      for (Node* earlier : node->controls()) use.user->add_control(earlier);
    }
    node->clear_controls();
    const auto [first, is_new] = firsts.try_emplace(node->origin().node, node);
    if (is_new) continue;
    output.replace_all_uses(node, first->second);
    output.remove(node);
  }
}

// Such as those that join, on every device but the first, a result that only the first hands out.
void remove_unused_calls(Graph& output) {
  std::vector<Node*> nodes = output.nodes();
  std::ranges::reverse(nodes);
  for (Node* node : nodes) {
    if (node->is("PartitionedCall") && node->uses().empty()) output.remove(node);
  }
}

class TensorflowBackend : public Backend {
 public:
  TensorflowBackend(const GradientLibrary& gradients, const UnlistedOps& unlisted_ops,
                    bool adds_save_signature)
      : gradients_(gradients),
        unlisted_ops_(unlisted_ops),
        adds_save_signature_(adds_save_signature) {}

  std::vector<std::vector<EmittedCollective>> emit(const Compilation& compilation) override {
    const auto& [model, entries, facts, sharded, local, target, destination] = compilation;
    std::unique_ptr<Module> output = local.module->sibling();
    NamedNodes named(*output, target);
    std::vector<std::vector<Value>> inputs;
    for (const EntryPoint& entry : entries)
      inputs.push_back(mapped(entry.inputs, [&](const auto& input) { return named.input(input); }));
    for (const EntryPoint& entry : entries) named.reserve_outputs(entry);

    std::vector<std::vector<EmittedCollective>> collectives;
    Emitter emitter(local, target, *output);
    for (size_t e = 0; e < entries.size(); ++e) {
      EmittedEntry emitted = emitter.emit_entry(local.entries[e], inputs[e]);
      std::vector<StaticShape> shapes;
      for (const Node* result : facts.program().entries[e].function->results())
        shapes.push_back(facts.of(result->input(0)).static_shape());
      named.connect_outputs(entries[e], emitted, shapes);
      collectives.push_back(std::move(emitted.collectives));
    }
    if (target.has_gpus) remove_unused_calls(output->graph());
    merge_one_shot_iterators(output->graph());
    emitter.finish();
    // Functions with work on the host were only the patterns for those that GPUs call.
    if (target.has_gpus) remove_unreachable_functions(*output);
    // With an object graph or a collection of variables, tf.saved_model.load would move every
    // variable to one device. Other collections name nodes that are gone.
    had_object_graph_ = !std::exchange(model.object_graph, {}).empty();
    model.collections.clear();
    model.other_meta_graphs.clear();
    original_ = std::exchange(model.module, std::move(output));

    gradients_.add_to(*model.module);
    unlisted_ops_.restore(*model.module, entries);
    connect_input_defaults(model, facts.program(), entries);
    if (adds_save_signature_) add_save_signature(model);
    mark_as_sharded(model);
    forbid_saving_again(model, facts.program(), entries);
    if (emitter.has_collective_ops() && format_of(destination) == ModelFormat::kSavedModel)
      add_roll_call(model, target);
    add_device_check(model, target, format_of(destination),
                     device_sharing_of(facts.program(), entries, local, target));
    return collectives;
  }

  std::vector<std::string> write(const Compilation& compilation,
                                 const CopyProgress& progress) override {
    std::vector<std::string> notes =
        write_model(compilation.model, compilation.destination, progress);
    if (had_object_graph_) {
      notes.insert(
          notes.begin(),
          "the object graph is not kept, as it would put all variables on one device: call the "
          "model through .signatures, or open it with graphshard.load");
    }
    return notes;
  }

 private:
  const GradientLibrary& gradients_;
  const UnlistedOps& unlisted_ops_;
  bool adds_save_signature_;
  bool had_object_graph_ = false;
  std::unique_ptr<Module> original_;  // Others may point into it.
};

}  // namespace

std::unique_ptr<Backend> tensorflow_backend(const GradientLibrary& gradients,
                                            const UnlistedOps& unlisted_ops,
                                            bool adds_save_signature) {
  return std::make_unique<TensorflowBackend>(gradients, unlisted_ops, adds_save_signature);
}

}  // namespace graphshard
