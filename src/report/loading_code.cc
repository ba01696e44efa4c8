#include <absl/strings/str_replace.h>

#include "ir/device_name.h"
#include "model/entry_points.h"
#include "report/summary.h"
#include "support/text.h"

namespace graphshard {
namespace {

// Names come from the model, and must stay text when the code is pasted. Python would read an
// escaped byte past ASCII as a character, so text that has one is given as bytes.
std::string python_string(std::string_view text) {
  const std::string quoted =
      absl::StrReplaceAll(std::string(text), {{"\\", "\\\\"}, {"\"", "\\\""}});
  const std::string shown = printable(quoted);
  if (shown == quoted) return '"' + shown + '"';
  return fmt::format(R"(b"{}".decode(errors="surrogateescape"))", hex_escaped(text));
}

struct DeviceNeeds {
  int cpus = 1;
  int gpus = 0;
  bool has_cluster = false;
};

DeviceNeeds needs_of(const Target& target) {
  DeviceNeeds needs;
  for (const std::string& device : target.devices) {
    const DeviceName name = DeviceName::parse(device).value_or(DeviceName());
    if (name.type == "CPU") needs.cpus = std::max(needs.cpus, name.id + 1);
    if (name.type == "GPU") needs.gpus = std::max(needs.gpus, name.id + 1);
    needs.has_cluster |= !name.job.empty() && name.job != "localhost";
  }
  return needs;
}

// The default one, else the first of the model's own, rather than one of --admin-signatures.
const std::string& shown_signature(const Model& model) {
  const auto rank = [](const Signature& signature) {
    return std::tuple(signature.key != kDefaultSignature,
                      signature.key.starts_with("__saved_model_"),
                      signature.key.starts_with("graphshard_"));
  };
  return std::ranges::min_element(model.signatures, {}, rank)->key;
}

// The loader needs them only to choose among several meta graphs.
std::string tags_argument(const Model& model) {
  if (model.other_meta_graphs.empty()) return "";
  return fmt::format(", tags=[{}]", join(mapped(model.tags, python_string), ", "));
}

// A comment, so that the code around it can still be pasted.
std::string serving_config(const DeviceNeeds& needs) {
  std::string counts;
  constexpr std::string_view kCount = "#   device_count {{ key: \"{}\" value: {} }}\n";
  if (needs.cpus > 1) counts += fmt::format(kCount, "CPU", needs.cpus);
  if (needs.gpus > 0) counts += fmt::format(kCount, "GPU", needs.gpus);
  if (counts.empty()) return "";
  return "# For TensorFlow Serving, give --tensorflow_session_config_file a file that holds:\n" +
         counts;
}

std::string code_for_saved_model(const Model& model, const std::string& path,
                                 const DeviceNeeds& needs) {
  std::string code;
  if (needs.cpus > 1) {
    code += fmt::format(
        "cpu = tf.config.list_physical_devices(\"CPU\")[0]\n"
        "tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] "
        "* {})\n",
        needs.cpus);
  }
  code +=
      fmt::format("model = tf.saved_model.load({}{})\ncall = model.signatures[{}]\n",
                  python_string(path), tags_argument(model), python_string(shown_signature(model)));
  return code + serving_config(needs);
}

// tf.saved_model.load would need a server, and so an open port, in the client.
std::string code_for_cluster(const Model& model, const std::string& path,
                             const std::string& cluster_file) {
  return fmt::format(
      "import graphshard\n"
      "# If the workers have a key, add key=\"cluster.key\".\n"
      "model = graphshard.load({}{}, cluster={})\ncall = model.signatures[{}]\n",
      python_string(path), tags_argument(model),
      python_string(cluster_file.empty() ? "cluster.json" : cluster_file),
      python_string(shown_signature(model)));
}

std::string code_for_session(const Model& model, const std::string& path, ModelFormat format,
                             const DeviceNeeds& needs) {
  std::string code = "session = tf.compat.v1.Session(";
  if (needs.has_cluster) code += "\"grpc://HOST:PORT\", ";
  code += fmt::format(
      "graph=tf.Graph(), config=tf.compat.v1.ConfigProto(device_count={{\"CPU\": {}}}))\n"
      "with session.graph.as_default():\n",
      needs.cpus);
  if (format == ModelFormat::kMetaGraph) {
    code += fmt::format("    tf.compat.v1.train.import_meta_graph({})\n", python_string(path));
  } else if (path.ends_with("txt")) {
    code += fmt::format(
        "    from google.protobuf import text_format\n"
        "    tf.import_graph_def(text_format.Parse(open({}).read(), tf.compat.v1.GraphDef()), "
        "name=\"\")\n",
        python_string(path));
  } else {
    code += fmt::format(
        "    tf.import_graph_def(tf.compat.v1.GraphDef.FromString(open({}, \"rb\").read()), "
        "name=\"\")\n",
        python_string(path));
  }
  if (model.saver && !model.checkpoint.empty()) {
    code += fmt::format("session.run({}, {{{}: {}}})\n", python_string(model.saver->restore_op),
                        python_string(model.saver->filename_tensor),
                        python_string(model.checkpoint.string()));
  }
  if (!model.init_op().empty())
    code += fmt::format("session.run({})\n", python_string(model.init_op()));
  return code;
}

}  // namespace

std::string loading_code(const Model& model, const std::string& path, ModelFormat format,
                         const Target& target, const std::string& cluster_file) {
  if (format == ModelFormat::kGraphText) return "";
  const DeviceNeeds needs = needs_of(target);
  if (needs.has_cluster && format == ModelFormat::kSavedModel)
    return code_for_cluster(model, path, cluster_file);
  return "import tensorflow as tf\n" + (format == ModelFormat::kSavedModel
                                            ? code_for_saved_model(model, path, needs)
                                            : code_for_session(model, path, format, needs));
}

std::string stablehlo_loading_code(const std::string& path) {
  return fmt::format("import graphshard\nmodel = graphshard.load({})\n", python_string(path));
}

}  // namespace graphshard
