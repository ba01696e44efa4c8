#include <filesystem>

#include "cli/commands.h"
#include "cli/progress_line.h"
#include "graphshard/shard.h"
#include "support/error.h"
#include "support/files.h"

namespace graphshard {

void define_shard_command(Command& command) {
  auto& arguments = command.make_arguments<PipelineArguments<ShardOptions>>();
  ShardOptions& options = arguments.options;
  EntryOptions& entries = options.entries;
  add_model_arguments(command, arguments.source);
  add_output_arguments(command, arguments.destination, false);
  command.option("--mesh", "MESH", options.mesh, "The devices' grid: data=2,model=4, or 4");
  command.flag("--auto", options.auto_plan, "Search for the layouts that are not given");
  command.option("--goal", "latency|throughput", options.goal,
                 "What --auto makes short: one call, or the time between many (default: latency)");
  command.option("--memory", "SIZE", options.memory, "The most that a device may hold: 16GiB");
  command.option("--save-layouts", "FILE", options.save_layouts,
                 "Write the plan as a file for --layouts");
  command.repeated("--layout", "PATTERN=SPEC", options.layouts,
                   "How to split inputs, variables or tensors: 'l*_w1=_,model'");
  command.option("--layouts", "FILE", options.layouts_file,
                 "A file of such layouts, one to a line");
  command.flag("--shard-update", options.shard_update,
               "Shard optimizer slots and the update along the batch's axis");
  command.flag("--shard-weights", options.shard_weights,
               "Shard the weights too, and gather each where it is used");
  command.integer_option("--micro-batches", "N", options.micro_batches,
                         "Work through each device's rows in N pieces, one after another");
  command.flag("--recompute", options.recompute,
               "Compute activations again for the gradients; with --memory, as few as it takes");
  command.option("--pipeline", "AXIS", options.pipeline,
                 "Put the layers in stages along this axis of the mesh");
  command.repeated("--report", "FILE", options.reports,
                   "Show the plan in an .html page, or give it to programs as .json");
  command.flag("--dry-run", options.dry_run,
               "Plan, but write no model; needs no -o and no weights");
  command.option("--devices", "cpu|gpu|LIST", options.devices,
                 "The mesh's devices, in row-major order");
  command.option("--cluster", "FILE", options.cluster_file,
                 "Place the mesh on the workers of a file in TF_CONFIG's form");
  command.option("--collectives", "auto|dataflow|nccl", options.collectives,
                 "Plain ops, or TensorFlow's collective ops (default: the faster that is safe)");
  command.option("--hardware", "NAME|FILE", options.hardware,
                 "Estimate time and memory for cpu, t4, l4, v100, a100, h100, h200 or a file");
  command.option("--emit", "tensorflow|stablehlo", options.emit,
                 "Write a model for TensorFlow (the default), or StableHLO for JAX to run");
  command.flag("--xla", options.xla, "Mark each device's work for XLA");
  command.flag("--admin-signatures", options.admin_signatures,
               "Add signatures that save and free the variables, for any caller");
  command.repeated("--signature", "KEY", entries.signatures, "A signature to keep; by default all");
  add_entry_arguments(command, entries.feeds, entries.fetches, entries.targets);
  command.option("--function", "NAME", entries.function,
                 "A saved function to make the signature from");
  command.repeated("--input-shape", "KEY=SIZES", entries.input_shapes,
                   "Pin an input's shape: x=8,224,224,3");
  command.option("--batch", "N", entries.batch,
                 "The size to plan for where the inputs leave one open (default: 64)");
  command.repeated("--sizes", "[KEY=]SIZES", entries.sizes,
                   "The same for each open dimension in turn, which stays open: 8,2048");
  command.repeated("--weight-name", "VARIABLE=TENSOR", options.weight_names,
                   "A variable's name in a --checkpoint of safetensors: 'l*/kernel=h.*.weight.T'");
  command.repeated("--print", "PATTERN", options.prints,
                   "Make the output print a tensor's shards as it runs");
  add_instrumentation_arguments(command, options.instrumentation);
  add_json_argument(command, arguments.json);
  command.examples(R"(
  # Split each batch over 4 CPU devices.
  graphshard shard model/ -o data_parallel/ --mesh 4
  # Find the layouts that are fastest on 8 GPUs of 16 GiB, and keep them in a file.
  graphshard shard model/ -o found/ --mesh data=2,model=4 --devices gpu \
      --auto --memory 16GiB --save-layouts found.txt
  # Split batches 2 ways and the named weights 4 ways. All else follows.
  graphshard shard model/ -o by_hand/ --mesh data=2,model=4 \
      --layout 'l*_w1=_,model' --layout 'l*_w2=model'
  # Split weights and optimizer slots over 8 GPUs.
  graphshard shard model/ -o on_gpus/ --mesh 8 --devices gpu --shard-weights
  # See the plan in a browser, and write no model.
  graphshard shard model/ --mesh 8 --shard-update --dry-run --report plan.html
  # A GraphDef has no signature, so name its inputs and outputs.
  graphshard shard frozen.pb -o frozen_sharded/ --mesh 2 --feed x:0 --fetch y:0)");
  command.on_run([&arguments, &command] {
    if (arguments.destination.path.empty() && !arguments.options.dry_run)
      fail_usage("--output is required, unless this is a --dry-run");
    if (arguments.source.path.ends_with(".keras") &&
        std::filesystem::is_regular_file(arguments.source.path)) {
      if (!arguments.destination.path.empty() &&
          is_within(arguments.source.path, arguments.destination.path))
        fail_usage("the output {} would be written over the input", arguments.destination.path);
      std::vector<std::string> words = {arguments.source.path, arguments.source.checkpoint};
      std::ranges::copy(command.words(), std::back_inserter(words));
      run_in_python("keras_archive", words);
    }
    print_summary(arguments.run_with_progress(shard), arguments.json);
  });
}

}  // namespace graphshard
