#include <malloc.h>

#include <cstdlib>
#include <vector>

#include "cli/commands.h"
#include "support/huge_pages.h"

namespace graphshard {
namespace {

// A quarter of a run would go to page faults. So the heap keeps what one pass frees for the next,
// and grows in one step onto huge pages.
void prepare_heap() {
  constexpr int kLargestFromHeap = 32 << 20;
  constexpr int kStep = 64 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargestFromHeap);
  mallopt(M_TRIM_THRESHOLD, 2 * kStep);
  mallopt(M_TOP_PAD, kStep);
  void* volatile first = std::malloc(kHugePage);
  prefer_huge_pages(first, kStep);
  std::free(first);
}

}  // namespace
}  // namespace graphshard

// NOLINTNEXTLINE(bugprone-exception-escape): run_command_line catches what commands raise.
int main(int argc, char** argv) {
  using namespace graphshard;
  prepare_heap();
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
