#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graphshard/model_files.h"
#include "graphshard/pass_options.h"

namespace graphshard {

// Which parts of a model are called.
struct EntryOptions {
  // Keys of signatures; by default all.
  std::vector<std::string> signatures = {};
  // "[KEY=]TENSOR" and op names, which become the signature `serving_default`.
  std::vector<std::string> feeds = {};
  std::vector<std::string> fetches = {};
  std::vector<std::string> targets = {};
  // A saved function to make that signature from instead.
  std::string function = {};
  // "KEY=8,224,224,3", with `?` for any size.
  std::vector<std::string> input_shapes = {};
  // The number that plans and estimates take for a size that the inputs leave open; else 64.
  std::string batch = {};
  // "[KEY=]8,2048": the same for each of an input's open dimensions in turn. They stay open.
  std::vector<std::string> sizes = {};
};

struct ShardOptions {
  // "data=2,model=4"; a bare "4" means "data=4". It may be empty if the layouts file has one.
  std::string mesh;
  // "cpu", "gpu", or a comma-separated list of device names.
  std::string devices = "cpu";
  // A file in the form of TF_CONFIG, whose chief and workers share the mesh.
  std::string cluster_file = {};
  // "dataflow", or "nccl" for TensorFlow's collective ops.
  std::string collectives = "auto";
  // Whether TensorFlow is to compile what it can with XLA.
  bool xla = false;
  // Adds the signatures `graphshard_save` and `graphshard_free`.
  bool admin_signatures = false;
  // A file of layouts, one to a line. Those in `layouts` come after its own.
  std::string layouts_file = {};
  // "PATTERN=SPEC"; the last that matches wins.
  std::vector<std::string> layouts = {};
  // Splits optimizer slots, embedding tables and the update along the batch's axes.
  bool shard_update = false;
  // The same, and the weights too: they are gathered where they are used.
  bool shard_weights = false;
  // Patterns of tensors whose shards the output prints as it runs.
  std::vector<std::string> prints = {};
  EntryOptions entries = {};
  Instrumentation instrumentation = {};
  // A built-in profile such as "h100", or a hardware file. The summary then has estimates.
  std::string hardware = {};
  // Files to show the plan in: a page if the name ends in .html, or its data if in .json.
  std::vector<std::string> reports = {};
  // Fills in the summary's `report_html` and `report_json`.
  bool keep_report = false;
  // Plans, but writes no model. It needs neither a destination nor the variables' values.
  bool dry_run = false;
  // Searches for the layouts that are not given. A bare count of devices may become two axes.
  bool auto_plan = false;
  // The most that a device may hold, such as "16GiB". It is an Error if no plan fits.
  std::string memory = {};
  // A file to write the plan to, for `layouts_file` to read.
  std::string save_layouts = {};
  // Each device works through its rows in so many pieces, one after another.
  std::optional<int64_t> micro_batches = {};
  // Activations are computed again in the backward pass. With `memory`, only as many as it takes.
  bool recompute = false;
  // The axis of the mesh that holds stages, and splits no tensor.
  std::string pipeline = {};
  // What `auto_plan` makes short: "latency", one call's time, or "throughput", the time between
  // calls.
  std::string goal = "latency";
  // "VARIABLE=TENSOR", where a checkpoint of safetensors has other names than the model. Each `*`
  // of the second stands for what that of the first matched. ".T" after it transposes the tensor.
  std::vector<std::string> weight_names = {};
  // "tensorflow", or "stablehlo" for a folder that JAX runs.
  std::string emit = "tensorflow";
};

struct ShardSummary {
  struct Device {
    std::string name;
    int64_t variable_bytes = 0;
    // Estimated, in the signature that takes most, with the variables. 0 without estimates.
    int64_t peak_bytes = 0;
  };
  struct Variable {
    std::string name;
    std::string shape;
    std::string layout;
    int64_t bytes = 0;
    // By dimension, how many elements stay together in a shard. Trailing 1s are left out.
    std::vector<int64_t> units = {};
    bool is_on_first_device_only = false;
    int stage = -1;  // Only its devices hold the variable. -1 if all do.
    // By dimension, of how many equal parts each shard has a piece, as of a fused kernel's queries,
    // keys and values. Trailing 1s are left out.
    std::vector<int64_t> parts = {};
  };
  // Exchanges of one kind over the same axes, in one signature. One in a loop counts once, or
  // once for each micro-batch. With stages, they are those of the stage that has most bytes.
  struct Exchanges {
    std::string signature;
    std::string kind;
    std::vector<std::string> axes;
    int64_t count = 0;
    // That each device gives them; an unknown size counts as `batch`.
    int64_t bytes = 0;
    // They run in each iteration of one of the model's loops, as for each token that it generates.
    bool in_loop = false;
  };
  // A node whose operands were split, but which runs on whole tensors.
  struct WholeOp {
    std::string node;
    std::string op;
    std::string reason;
    int64_t gathered_bytes = 0;
    std::string cause = {};  // Of the split that it undoes.
    std::string remedy = {};
  };
  // What one call of a signature is expected to take. An unknown size counts as `batch`.
  // Its parts are those of the busiest stage.
  struct Estimate {
    struct Stage {
      double busy_seconds = 0;
      int64_t peak_bytes = 0;
    };
    // The nodes of one op that run again, on all stages together.
    struct Recomputed {
      std::string op;
      int64_t count = 0;
      double seconds = 0;
    };

    std::string signature;
    double compute_seconds = 0;
    double exchange_seconds = 0;
    int64_t peak_bytes = 0;         // On the fullest device, with the variables.
    double seconds = 0;             // Of the whole call. On GPUs, collectives overlap with compute.
    double idle_seconds = 0;        // Spent waiting for other stages: the bubble.
    double recomputed_seconds = 0;  // A part of `compute_seconds`.
    // The unsharded model's products, over what all devices could do in `seconds` at their peak.
    double share_of_peak = 0;
    std::vector<Stage> stages = {};
    std::vector<Recomputed> recomputed = {};  // The costliest first.
    double seconds_between_calls = 0;         // If many are under way at once.
  };
  // An op that all micro-batches must have reached before any goes on.
  struct Barrier {
    std::string signature;
    std::string node;
    std::string op;
    int64_t kept_bytes = 0;     // That a device holds of all micro-batches until then.
    double repeated_share = 0;  // Of the signature's products, which are computed again after it.
  };
  struct Stage {
    std::vector<int> devices;
  };
  // The estimates of a plan, over all signatures.
  struct ComparedPlan {
    std::string name;
    std::string mesh;
    std::string flags;
    double seconds = 0;
    int64_t peak_bytes = 0;
    double share_of_peak = 0;
    bool fits = true;
  };

  std::string output;  // Empty after a dry run.
  std::string mesh;
  std::vector<std::string> signatures;
  std::vector<Device> devices;
  int64_t variable_bytes = 0;  // Of the unsharded model.
  std::vector<Variable> variables;
  std::vector<Exchanges> exchanges;
  std::vector<WholeOp> whole_ops;
  std::vector<std::string> notes;
  // The lines of Python that load the output.
  std::string loading_code;
  // The name of the profile that the estimates are for. Both are empty unless they were asked
  // for, or there are micro-batches, stages or recomputation.
  std::string hardware;
  std::vector<Estimate> estimates;
  // The reports that were written.
  std::vector<std::string> reports;
  // With `keep_report`: what such files hold.
  std::string report_html;
  std::string report_json;
  // With `auto_plan`: the search's main choices, as lines of a layouts file.
  std::vector<std::string> chosen;
  // The layouts file that was written, if any.
  std::string saved_layouts;
  int64_t micro_batches = 1;
  std::vector<Barrier> barriers;
  // What `recompute` would spare a device of the bytes that are kept across barriers.
  int64_t sparable_bytes = 0;
  bool recomputes = false;
  // The axis that holds stages, if any, and how many runs of layers each has.
  std::string pipeline;
  int64_t interleaving = 1;
  std::vector<Stage> stages;
  // After a search or for a report: this plan, then one device and the standard plans.
  std::vector<ComparedPlan> compared;
  // If little or nothing of the model's work is split: that, and why.
  std::string unsplit;
  // That of `auto_plan`, or empty. For throughput, the compared plans' seconds are those between
  // calls.
  std::string goal;

  std::string to_text() const;
  std::string to_json() const;
};

// Reads a model, and writes one that stock TensorFlow runs across the mesh with the same results,
// calls and checkpoints. Raises Error.
ShardSummary shard(const ModelSource& source, const ModelDestination& destination,
                   const ShardOptions& options);

}  // namespace graphshard
