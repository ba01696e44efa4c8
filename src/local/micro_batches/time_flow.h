// Which values of a local program there is one of for each micro-batch.
#pragma once

#include <absl/container/flat_hash_set.h>

#include "local/program.h"

namespace graphshard {

// _Collect(x) is the list of every micro-batch's x. It lasts only until the loops are made.
inline constexpr std::string_view kCollectOp = "_Collect";

class TimeFlow {
 public:
  // A loop or a conditional may be run for each micro-batch, unless it has an effect or a barrier.
  // This has each of the others take and give lists, so that its regions get loops of their own.
  // Time must have been separated from the devices.
  explicit TimeFlow(LocalProgram& program);

  // The entries, and the regions of those others.
  const std::vector<Function*>& regions() const { return regions_; }
  bool differs_in_time(Value value) const { return differing_.contains(value); }
  // A twin of a node has the original's flow.
  void add_twin(Node& twin, Node& original);

  // It takes a value of each micro-batch, and gives one for all.
  bool is_sink(const Node& node) const;
  // Whether it can run once for each micro-batch, although the model runs it once.
  bool may_repeat(Node& node) const;

 private:
  void pass_in_time(Node& owner);
  void follow_step_resources();
  void open_regions(Function& region);
  void open(Node& owner);
  void list_operand(Node& user, int input, DeviceSet devices);
  void unlist(Value list, DataType element, const Node& purpose, DeviceSet devices);

  LocalProgram& program_;
  std::vector<Function*> regions_;
  absl::flat_hash_set<Value> differing_;
  absl::flat_hash_map<Value, Value> lists_;  // That each value was taken from.
};

}  // namespace graphshard
