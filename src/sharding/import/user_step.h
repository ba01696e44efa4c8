#pragma once

#include "graphshard/shard.h"
#include "sharding/layouts_file.h"
#include "sharding/name_pattern.h"
#include "sharding/step_plan.h"

namespace graphshard {

// What the flags and the layouts file say of micro-batches, recomputation and stages. Flags win.
class UserStep {
 public:
  // What cannot be honoured is a UsageError.
  UserStep(const ShardOptions& options, const LayoutsFile& file, const Mesh& mesh);

  // Without the pins.
  const StepPlan& step() const { return step_; }
  // With them. The variables must have their checkpoint keys by now.
  StepPlan resolve(const Program& program) const;

  bool gives_micro_batches() const { return gives_micro_batches_; }
  bool gives_pipeline() const { return pipeline_axis_ >= 0; }
  bool gives_interleaving() const { return gives_interleaving_; }
  // Recomputation is asked for, but only as much as the memory limit takes.
  bool fits_recomputation() const { return fits_recomputation_; }
  // A bit for each axis that the user's layouts name.
  uint32_t named_axes() const { return named_axes_; }

 private:
  struct Pin {
    NamePattern pattern;
    int stage;
  };

  void read_micro_batches(const ShardOptions& options, const LayoutsFile& file);
  void read_recomputation(const ShardOptions& options, const LayoutsFile& file);
  void read_pipeline(const ShardOptions& options, const LayoutsFile& file, const Mesh& mesh);
  void read_pin(std::string_view text, const Mesh& mesh);
  void note_axes(std::string_view line, std::string_view specs, const Mesh& mesh);

  StepPlan step_;
  std::vector<Pin> pins_;
  int pipeline_axis_ = -1;  // Unlike the step's, it may have just one place.
  uint32_t named_axes_ = 0;
  bool gives_micro_batches_ = false;
  bool gives_interleaving_ = false;
  bool fits_recomputation_ = false;
};

}  // namespace graphshard
