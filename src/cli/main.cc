#include <malloc.h>

#include <vector>

#include "cli/commands.h"

// NOLINTNEXTLINE(bugprone-exception-escape): run_command_line catches what commands raise.
int main(int argc, char** argv) {
  using namespace graphshard;
  // Each pass frees large tables that the next one allocates again. Handing them back to the system
  // in between costs a page fault for every page.
  constexpr int kLargestKept = 32 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargestKept);
  mallopt(M_TRIM_THRESHOLD, 2 * kLargestKept);
  const std::vector<CommandEntry> commands = {
      {"shard", "Make a model run across many devices", define_shard_command},
      {"lower", "Make a TPU model run on CPUs or GPUs", define_lower_command},
      {"opt", "Run single passes on a model, or convert its format", define_opt_command},
      {"inspect", "Show a model's signatures, variables, ops, loops and TPU clusters",
       define_inspect_command},
      {"ops", "List the ops that can be split, and along what", define_ops_command},
      {"verify", "Run two models in TensorFlow and compare them", define_verify_command},
      {"worker", "Serve one task of a TensorFlow cluster", define_worker_command},
  };
  return run_command_line(commands, argc, argv);
}
