#include "local/quantized_operands.h"

#include "ir/builder.h"
#include "local/devices.h"

namespace graphshard {
namespace {

// Nothing unless the type is quantized: `quint8` has the bits of `uint8`.
std::optional<DataType> plain_twin(DataType type) {
  const std::string name(type_name(type));
  return name.starts_with('q') ? parse_type(name.substr(1)) : std::nullopt;
}

void unquantize_operands(Node& loop, LocalProgram& program) {
  Function& body = *regions_of(loop)[0];
  bool has_changed = false;
  for (int i = num_carried(loop); i < loop.num_inputs(); ++i) {
    const Value given = loop.input(i);
    const std::optional<DataType> plain = plain_twin(given.type());
    if (!plain) continue;
    const auto bitcast = [&](Value value, DataType type) {
      const Value result = Builder(value.node->graph(), loop.name()).bitcast(value, type);
      set_devices(*result.node, devices_holding(value));
      program.give_shape(result, value);
      return result;
    };
    loop.set_input(i, bitcast(given, *plain));
    Node& arg = *body.args()[i];
    const std::vector<Use> uses = data_uses(arg);
    arg.set_attr("T", attr::type(*plain));
    const Value quantized = bitcast(arg.output(), given.type());
    for (const Use use : uses) use.redirect(quantized);
    has_changed = true;
  }
  if (has_changed)
    loop.set_attr("Tin", attr::types(types_of(loop.inputs().subspan(num_carried(loop)))));
}

}  // namespace

void unquantize_loop_operands(LocalProgram& program) {
  for (Function* region : regions_in(program)) {
    for (Node* node : region->body().nodes()) {
      if (node->is(kLoopOp)) unquantize_operands(*node, program);
    }
  }
}

}  // namespace graphshard
