#include "graphshard/inspect.h"
#include "support/text.h"

namespace graphshard {
namespace {

using Lines = std::vector<std::string>;

// A heading and its first items; nothing if there are none. `describe` gives a line, or Lines.
template <typename Item, typename Describe>
std::string section(std::string_view heading, const std::vector<Item>& items, Describe describe) {
  constexpr size_t kShown = 20;
  if (items.empty()) return "";
  std::string text = fmt::format("\n{} ({})\n", heading, items.size());
  for (size_t i = 0; i < std::min(items.size(), kShown); ++i) {
    for (const std::string& line : Lines{describe(items[i])}) text += text_line("  {}", line);
  }
  if (items.size() > kShown)
    text += fmt::format("  and {} more, which --json lists\n", items.size() - kShown);
  return text;
}

std::string fact(std::string_view label, std::string_view value) {
  return value.empty() ? "" : text_line("{:<12}{}", label, value);
}

std::string suffix(std::string_view word, const std::string& value) {
  return value.empty() ? "" : fmt::format(" {} {}", word, value);
}

std::string tensor_line(const Inspection::Tensor& tensor) {
  return fmt::format("{}: {}{}  ({})", tensor.key, tensor.type, tensor.shape, tensor.name);
}

Lines signature_lines(const Inspection::Signature& signature) {
  Lines lines = {signature.key};
  for (const Inspection::Tensor& input : signature.inputs)
    lines.push_back("  in   " + tensor_line(input));
  for (const Inspection::Tensor& output : signature.outputs)
    lines.push_back("  out  " + tensor_line(output));
  return lines;
}

Lines saved_function_lines(const Inspection::SavedFunction& function) {
  if (function.traces.size() == 1) return {function.name + " " + function.traces[0]};
  Lines lines;
  for (size_t i = 0; i < function.traces.size(); ++i) {
    lines.push_back(fmt::format("{}#{} {}", function.name, i, function.traces[i]));
  }
  return lines;
}

std::string variable_line(const Inspection::Variable& variable) {
  return fmt::format("{:>10}  {}: {}{}{}{}", format_bytes(static_cast<double>(variable.bytes)),
                     variable.name, variable.type, variable.shape, suffix("on", variable.device),
                     suffix("in", variable.function));
}

std::string op_line(const std::pair<std::string, size_t>& op) {
  return fmt::format("{:>7}  {}", op.second, op.first);
}

std::string function_line(const Inspection::Function& function) {
  return fmt::format("{}: {} nodes, {} in, {} out", function.name, function.nodes,
                     function.arguments, function.results);
}

std::string loop_line(const Inspection::Loop& loop) {
  return fmt::format("{} ({}){}", loop.name, loop.kind, suffix("in", loop.function));
}

std::string cluster_line(const Inspection::TpuCluster& cluster) {
  return fmt::format("{}{}: {} nodes, {} of them on the host, {} replica(s)", cluster.name,
                     suffix("in", cluster.function), cluster.nodes, cluster.host_nodes,
                     cluster.replicas);
}

Lines host_loop_lines(const Inspection::HostLoop& loop) {
  std::string text = loop.name + suffix("in", loop.function);
  for (const auto& [key, value] : loop.function_attrs) text += fmt::format(" {}={}", key, value);
  text += fmt::format(": {} nodes, {} argument(s)", loop.members.size(), loop.arguments.size());
  return {text, "  compile    " + loop.compile, "  condition  " + loop.condition};
}

}  // namespace

std::string Inspection::to_text() const {
  std::string text = fact("File", file);
  text += fact("Format", fmt::format("{}, graph version {}", format, producer));
  text += fact("Tags", join(tags, ",") + suffix("; --tags also takes", join(other_tags, " or ")));
  text += fact("Checkpoint", checkpoint);
  text += fact("Assets", join(assets, ", "));
  text += fact("Nodes", std::to_string(nodes));
  text += fact("Variables", format_bytes(static_cast<double>(variable_bytes())));
  text += fact("Custom ops", join(unknown_ops, ", "));
  text += section("Signatures", signatures, signature_lines);
  text += section("The infeed, for --feed", tpu_ends.inputs, tensor_line);
  text += section("Likely outputs, for --fetch", tpu_ends.outputs, tensor_line);
  text += section("Placeholders, for --feed", loose_ends.inputs, tensor_line);
  text += section("Tensors that nothing reads, for --fetch", loose_ends.outputs, tensor_line);
  text += section("Saved functions, for --function", saved_functions, saved_function_lines);
  text += section("Variables", variables, variable_line);
  text += section("Ops", ops, op_line);
  text += section("Functions", functions, function_line);
  text += section("Loops", loops, loop_line);
  text += section("TPU clusters", tpu_clusters, cluster_line);
  text += section("Host training loops", host_loops, host_loop_lines);
  return text;
}

}  // namespace graphshard
