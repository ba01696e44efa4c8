#pragma once

#include "cost/gpu_collectives.h"
#include "cost/ledger.h"
#include "cost/op_runner.h"
#include "cost/pipeline_loop.h"

namespace graphshard {

// Walks an entry of the local program once, by its schedule, for one device of each stage.
class EntryWalk {
 public:
  EntryWalk(const LocalProgram& local, const CostModel& cost);

  Ledger& run(Function& entry);

 private:
  // What the walk gathers in the body of a loop of micro-batches.
  struct MicroBatchLoop {
    double count;
    int first_tick;
    int open_iterations;
    std::vector<PipelineLoop::Task> tasks = {};
    std::vector<PipelineLoop::Transfer> transfers = {};
    std::vector<LiveRanges::Copies> stored = {};
    // The rows of the inputs that have come for later iterations.
    std::vector<LiveRanges::Buffer> early_rows = {};
  };

  // Where the walk is.
  struct Context {
    int stage;  // That runs the region, or kAllStages if its steps say which.
    double times = 1;
    bool is_recomputed = false;
    bool is_entry = false;
    MicroBatchLoop* loop = nullptr;
  };

  // One run of a region.
  struct Run {
    Frame& frame;
    const Context& at;
    ReadyTimes ready = {};
  };

  // Of a step's collectives.
  struct Start {
    double ready;  // The time from which they can run.
    double seconds;
  };

  // entry_walk.cc
  int stage_of(const Node& node, const Context& at) const;
  std::vector<Held> run_region(Function& region, const std::vector<Held>& args, const Context& at,
                               const std::function<void()>& on_entry = {});
  void run_nodes(const Step& step, Run& run);
  void run_node(Node& node, Frame& frame, Context at);

  // walk_collectives.cc
  void run_in_turn(Function& region, Run& run);
  void run_overlapped(Function& region, Run& run);
  void keep_constants(Function& region, const Context& at);
  void land(const Step& step, double arrival, GpuCollectives& buffers);
  Start start_collectives(const Step& step, Run& run);
  double operand_bytes(const Node& collective, const Frame& frame) const;
  Start start_transfers(const Step& step, Run& run);
  void define_shared_results(const std::vector<Node*>& nodes, Frame& frame);

  // walk_control_flow.cc
  void pass_operands(const Node& owner, const Context& at);
  void define_results(Node& owner, const std::vector<Held>& results, Frame& frame);
  void run_loop(Node& loop, Frame& frame, Context at);
  void run_conditional(Node& conditional, Frame& frame, const Context& at);
  void run_micro_batches(Node& loop, Frame& frame, Context at);
  std::vector<Held> later_operands(Node& loop, Frame& frame, const Context& at);
  void note_store(const Node& node, const Frame& frame, const Context& at);
  void note_early_rows(Node& node, const Frame& frame, const Context& at);
  void run_task(Node& task, Frame& frame, const Context& at);

  const LocalProgram& local_;
  const CostModel& cost_;
  LiveRanges memory_;
  Ledger ledger_;
  StageClocks& clocks_;
  OpRunner ops_;
};

}  // namespace graphshard
