#pragma once

#include <string>
#include <vector>

#include "graphshard/model_files.h"
#include "graphshard/pass_options.h"

namespace graphshard {

struct LowerOptions {
  // "cpu" or "gpu" for one device for each core of each replica, or a comma-separated list of
  // device names, which the cores share if it is shorter.
  std::string devices = "cpu";
  // Computes in float32 what the model computes in bfloat16.
  bool float32 = false;
  // "[KEY=]TENSOR" and op names, which become the signature `serving_default`. If any is given,
  // what neither that nor the saver needs is left out.
  std::vector<std::string> feeds = {};
  std::vector<std::string> fetches = {};
  std::vector<std::string> targets = {};
  Instrumentation instrumentation = {};
  // Where all replicas would make the same update, each makes a shard of it.
  bool shard_update = false;
  // With `fetches`: another batch size than the graph's, or "any".
  std::string batch = {};
  // With `fetches`: dropouts hand on their inputs.
  bool no_dropout = false;
  // Or "stablehlo", for one program that a device for each replica runs under JAX.
  std::string emit = "tensorflow";
};

struct LowerSummary {
  struct Cluster {
    std::string name;
    int replicas = 0;
    int cores_per_replica = 0;
    // Whether its shardings split work over the cores of a replica.
    bool is_partitioned = false;
    // The variables whose update is split.
    int split_variables = 0;
  };

  std::string output;
  std::vector<std::string> devices;
  std::vector<Cluster> clusters;
  // The keys of the inputs that stand for the infeed's tensors.
  std::vector<std::string> infeed_inputs;
  std::vector<std::string> notes;
  // The lines of Python that load the output.
  std::string loading_code;

  std::string to_text() const;
  std::string to_json() const;
};

// Reads a model that was written for a TPU, and writes one that stock TensorFlow runs on CPUs or
// GPUs with the same results. Raises Error.
LowerSummary lower(const ModelSource& source, const ModelDestination& destination,
                   const LowerOptions& options);

}  // namespace graphshard
