// Sums and gathers as TensorFlow's collective ops, which use NCCL on GPUs.
#pragma once

#include <vector>

#include "emit/exchange_group.h"

namespace graphshard {

// The collective ops of one graph. NCCL needs all devices to start theirs in the same order.
class Collectives {
 public:
  // `count` numbers the collective ops of the whole output.
  Collectives(int& count, int num_devices) : count_(count), last_(num_devices) {}

  static bool can_do(const Node& exchange);
  // Gives a bundle for each place.
  std::vector<Bundle> emit(const ExchangeGroup& group);
  // Gives a loop, which may hold collective ops of its own, a place in the order.
  void put_in_order(Node* loop);

 private:
  // For each place: flat tensors, and then for each of them the number of its length.
  std::vector<Bundle> run(const ExchangeGroup& group, const std::vector<Bundle>& padded,
                          const std::vector<Reduction>& reductions);
  std::vector<Bundle> all_reduce(const ExchangeGroup& group);
  std::vector<Bundle> all_gather(const ExchangeGroup& group);

  int& count_;
  std::vector<Node*> last_;  // By device.
};

}  // namespace graphshard
