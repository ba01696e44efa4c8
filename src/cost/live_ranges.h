#pragma once

#include <vector>

#include "cost/estimate.h"

namespace graphshard {

// The buffers of one device of each stage, each alive from the tick that made it to the one that
// dropped its last reference. Sizes may still change afterwards, so they are added up only at the
// end.
class LiveRanges {
 public:
  using Buffer = int;
  // Stands for memory that is counted elsewhere, or too small to count.
  static constexpr Buffer kNone = -1;

  // Each buffer takes a multiple of `granule` bytes, unless that is 0.
  explicit LiveRanges(double granule) : granule_(granule) {}

  int now() const { return now_; }
  void tick() { ++now_; }
  // New buffers lie on that stage.
  int stage() const { return stage_; }
  void set_stage(int stage) { stage_ = stage; }

  // With no reference yet.
  Buffer allocate(double bytes, const Origin& origin);
  // The same, for one that may have been there since an earlier tick.
  Buffer allocate_since(int tick, double bytes, const Origin& origin);
  // From the first tick to the last.
  void allocate_for_good(double bytes, Origin origin) {
    ranges_.push_back({bytes, origin, stage_, 0});
  }
  // For this tick alone.
  void allocate_briefly(double bytes, Origin origin) {
    ranges_.push_back({bytes, origin, stage_, now_, now_});
  }
  void hold(Buffer buffer);
  void release(Buffer buffer);
  bool is_held(Buffer buffer) const { return buffer != kNone && at(buffer).references > 0; }
  // Whether an op may write its result of `bytes` over it.
  bool can_overwrite(Buffer buffer, double bytes) const;
  bool was_made_since(Buffer buffer, int tick) const;
  // With all that it keeps.
  double bytes_of(Buffer buffer) const;

  // A list or the like keeps its elements for as long as it lives.
  void keep(Buffer container, Buffer element);
  size_t num_kept() const { return kept_.size(); }
  // What a loop's body made since `tick` and left in containers, it left there `times` over.
  void repeat_kept(size_t first_kept, int tick, double times);
  // What a stage holds of other micro-batches, beside a buffer of the present one.
  struct Copies {
    Buffer buffer;
    double count;
    int stage;
  };
  // They are there from `tick`, when the loop began, for as long as the buffer is. One that is
  // stored several times has only its most copies, and one from before the loop has none.
  void keep_copies(std::vector<Copies> stored, int tick);

  // A variable's own memory is not counted here, so a buffer ends when a variable takes it over,
  // and begins when a variable leaves it to those who still read it.
  void give_to_variable(Buffer buffer);
  void take_from_variable(Buffer buffer, double bytes, const Origin& origin);

  std::vector<double> bytes_by_tick(int stage) const;
  std::vector<double> peak_by_stage(int stages) const;
  // The largest first.
  std::vector<Estimate::LiveTensor> largest_at(int tick, int stage, size_t most) const;

 private:
  static constexpr int kNever = INT32_MAX;

  struct Range {
    double bytes;
    Origin origin;
    int stage;
    int first;
    int last = kNever;
    int references = 0;
    bool is_variable = false;
    bool is_kept = false;
    std::vector<Buffer> elements = {};

    bool is_on(int other) const { return stage == other || stage == kAllStages; }
  };

  const Range& at(Buffer buffer) const { return ranges_[buffer]; }
  double rounded_bytes(const Range& range) const;

  double granule_;
  int now_ = 0;
  int stage_ = 0;
  std::vector<Range> ranges_;
  std::vector<Buffer> kept_;
};

}  // namespace graphshard
