#include "backend/stablehlo/module_writer.h"

#include "backend/stablehlo/collectives.h"
#include "backend/stablehlo/obstacles.h"
#include "backend/stablehlo/scope.h"
#include "support/text.h"

namespace graphshard::hlo {
namespace {

using nlohmann::json;

// Of `main`: its arguments, or its results.
struct Ports {
  json& add(X x, std::string_view kind, json name) {
    tensors.push_back(x);
    return described.emplace_back(json{{"kind", kind},
                                       {"name", std::move(name)},
                                       {"dtype", type_name(x.type)},
                                       {"shape", x.shape}});
  }
  void add(X x, const KeptState& state) {
    constexpr std::array kKinds = {"variable", "counter", "entropy"};
    add(x, kKinds.at(static_cast<size_t>(state.kind)),
        state.variable >= 0 ? json(state.variable) : json(state.name));
  }

  Tensors tensors;
  json described = json::array();
};

// The program cuts its shard out of the whole input. Where it needs no more, the gathers are dead.
Tensor fed_input(EntryState& state, const Node& argument, const Shape& shape, int number,
                 Ports& ports) {
  const Mesh& mesh = state.program.mesh;
  Layout layout;
  std::vector<std::vector<std::string>> names(shape.size());
  for (const StaticShape& cut : argument.attr(kFedCutsAttr).shapes()) {
    const Shape listed = cut.dims.value_or(Shape());
    const AxisList axes = AxisList::of(part_of(listed, 1));
    if (shape.at(listed.at(0)) % mesh.num_shards(axes) != 0) continue;
    layout.set(listed[0], {axes});
    names[listed[0]] =
        mapped(axes.to_vector(), [&](int64_t axis) { return mesh.axes().at(axis).name; });
  }
  const Tensor part =
      state.code.fresh(argument.output_types()[0], shard_box(shape, layout, mesh, 0).size);
  ports.add(part, "input", number)["axes"] = names;
  Tensor whole = part;
  for (const auto& [dimension, split] : layout.cuts())
    whole = all_gather(state, whole, split.axes, dimension);
  if (layout.is_replicated()) return whole;
  const auto begin = [&](int lane) {
    return shard_box(shape, layout, mesh, state.device_of(lane)).begin;
  };
  whole.held = std::make_shared<HeldPart>(HeldPart{part, ByLane<Shape>::of(state.lanes, begin)});
  return whole;
}

}  // namespace

void note_fed_layout(Node& argument, const Layout& layout, const Mesh& mesh) {
  std::vector<StaticShape> cuts;
  for (const auto& [dimension, split] : layout.cuts()) {
    const AxisList axes = split.axes.among(mesh.splitting_axes().mask());
    if (!axes.empty()) cuts.push_back(StaticShape::of(Shape{dimension} + axes.to_vector()));
  }
  if (!cuts.empty()) argument.set_attr(kFedCutsAttr, attr::shapes(cuts));
}

WrittenModule write_module(const LocalProgram& program, const Entry& entry,
                           const std::vector<Shape>& shapes) {
  EntryState state(program, entry);
  state.left_out = nodes_to_leave_out(entry);
  Ports arguments;
  const Items inputs = mapped(entry.function->args(), [&](const Node* argument) {
    if (!is_supported(argument->output_types()[0])) return Item();
    const auto number = static_cast<int>(arguments.tensors.size());
    return Item(fed_input(state, *argument, shapes.at(number), number, arguments));
  });
  Scope scope(state);
  const Items outputs = scope.write(*entry.function, inputs);
  scope.agree_on_failure();

  Ports results;
  for (size_t i = 0; i < outputs.size() && entry.is_signature; ++i) {
    if (!outputs[i].is(Item::Kind::kTensor)) invalid("every run fails before it has its results");
    if (outputs[i].tensor.unpadded) unsupported("a result's shape differs between devices");
    results.add(outputs[i].tensor, "output", i);
  }
  for (const auto& [slot, item] : scope.written()) {
    const Item first = state.first_state(slot);
    if (slot == EntryState::kFailureSlot) results.add(item.tensor, "failure", 0);
    if (!state.kept().contains(slot)) continue;
    const Item form = common_form(state.code, {{&first, &state.lanes}, {&item, &state.lanes}});
    results.add(conformed(item, form).tensor, state.kept().at(slot));
  }
  for (const auto& [slot, kept] : state.kept()) arguments.add(kept.argument.tensor, kept);
  const auto types = [](const Ports& ports) {
    return join(mapped(ports.tensors, type_text), ", ");
  };
  return {
      fmt::format("{}\"func.func\"() ({}) {{function_type = ({}) -> ({}), sym_name = \"main\"}} : "
                  "() -> ()\n",
                  state.alias_definitions(),
                  Code::close(state.block, arguments.tensors, results.tensors, "func.return").text,
                  types(arguments), types(results)),
      {{"arguments", arguments.described},
       {"results", results.described},
       {"checks", state.checks()}}};
}

}  // namespace graphshard::hlo
