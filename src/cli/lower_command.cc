#include "cli/commands.h"
#include "cli/progress_line.h"
#include "graphshard/lower.h"

namespace graphshard {

void define_lower_command(Command& command) {
  auto& arguments = command.make_arguments<PipelineArguments<LowerOptions>>();
  LowerOptions& options = arguments.options;
  add_model_arguments(command, arguments.source);
  add_output_arguments(command, arguments.destination);
  command.option("--devices", "cpu|gpu|LIST", options.devices,
                 "One for each core of each replica, or a list for them to share");
  command.option("--emit", "tensorflow|stablehlo", options.emit,
                 "Write a model for TensorFlow (the default), or StableHLO for JAX to run");
  command.flag("--float32", options.float32, "Compute in float32 instead of bfloat16");
  command.flag("--shard-update", options.shard_update,
               "Split the variables and their update among the replicas");
  add_entry_arguments(command, options.feeds, options.fetches, options.targets);
  command.option("--batch", "N|any", options.batch,
                 "With --fetch: another batch size than the graph's");
  command.flag("--no-dropout", options.no_dropout, "With --fetch: turn dropout off, for inference");
  add_instrumentation_arguments(command, options.instrumentation);
  add_json_argument(command, arguments.json);
  command.examples(R"(
  # One CPU device for each core of each replica.
  graphshard lower tpu_model/ -o lowered/
  # All replicas on one device, in float32.
  graphshard lower tpu_model/ -o on_one_cpu/ --devices /device:CPU:0 --float32)");
  command.on_run(
      [&arguments] { print_summary(arguments.run_with_progress(lower), arguments.json); });
}

}  // namespace graphshard
