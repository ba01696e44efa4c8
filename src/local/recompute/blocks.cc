#include "local/recompute/blocks.h"

#include <algorithm>
#include <deque>
#include <numeric>

namespace graphshard {
namespace {

// Cut i lies before node i, counted from the first.
class BlockCutter {
 public:
  BlockCutter(std::span<const Activation> activations, int begin, int end)
      : activations_(activations.begin(), activations.end()),
        wanted_before_(end - begin + 1),
        working_(end - begin) {
    for (Activation& each : activations_) {
      each.made -= begin;
      each.last_read = std::min(each.last_read, end - 1) - begin;
      if (each.is_wanted) wanted_before_[each.made + 1] += each.bytes;
      working_[each.made] = std::max(working_[each.made], each.working_bytes);
    }
    least_room_ = std::max(std::ranges::max(wanted_before_), std::ranges::max(working_));
    std::partial_sum(wanted_before_.begin(), wanted_before_.end(), wanted_before_.begin());
  }

  std::vector<int> best(double in_flight) const {
    constexpr double kGrowth = 1.0625;
    std::vector<int> best_ends = {last_cut()};
    double least = peak_bytes(best_ends, in_flight);
    for (double room = least_room_; room < least; room *= kGrowth) {
      std::vector<int> ends = narrowest_cuts(room);
      const double bytes = peak_bytes(ends, in_flight);
      if (bytes >= least) continue;
      least = bytes;
      best_ends = std::move(ends);
    }
    return best_ends;
  }

 private:
  int last_cut() const { return static_cast<int>(wanted_before_.size()) - 1; }
  double wanted_between(int from, int to) const {
    return wanted_before_[to] - wanted_before_[from];
  }

  // What reaches further than a block, such as a skip connection, crosses some cut anyway.
  std::vector<double> widths(double room) const {
    // Of two equal cuts, the better is at a tensor that the backward pass takes as it is.
    constexpr double kIfUnwanted = 1 + 1.0 / 64;
    std::vector<double> changes(wanted_before_.size());
    for (const auto& [made, last_read, bytes, is_wanted, working_bytes] : activations_) {
      if (last_read <= made || wanted_between(made + 1, last_read) > room) continue;
      const double width = is_wanted ? bytes : kIfUnwanted * bytes;
      changes[made + 1] += width;
      changes[last_read + 1] -= width;
    }
    std::partial_sum(changes.begin(), changes.end(), changes.begin());
    return changes;
  }

  // A shortest path over the cuts. Each block must fit in `room` beside what crosses the cuts
  // before it, so the early ones may be longer.
  std::vector<int> narrowest_cuts(double room) const {
    std::vector<double> totals = widths(room);
    std::vector<int> previous(totals.size());
    std::deque<int> within_reach = {0};  // Their totals rise.
    for (int cut = 1; cut <= last_cut(); ++cut) {
      const auto fits = [&](int from) {
        return totals[from] + wanted_between(from, cut) + working_[cut - 1] <= room;
      };
      while (within_reach.size() > 1 && !fits(within_reach.front())) within_reach.pop_front();
      previous[cut] = within_reach.front();
      totals[cut] += totals[previous[cut]];
      while (!within_reach.empty() && totals[within_reach.back()] > totals[cut])
        within_reach.pop_back();
      within_reach.push_back(cut);
    }
    std::vector<int> ends;
    for (int cut = last_cut(); cut > 0; cut = previous[cut]) ends.push_back(cut);
    std::ranges::reverse(ends);
    return ends;
  }

  // When the backward pass is at a block, the later ones have gone.
  double peak_bytes(const std::vector<int>& ends, double in_flight) const {
    double kept = 0;
    double peak = 0;
    auto each = activations_.begin();
    for (const int end : ends) {
      double within = 0;
      for (; each != activations_.end() && each->made < end; ++each) {
        if (each->last_read >= end) {
          kept += each->bytes;
        } else if (each->is_wanted) {
          within += each->bytes;
        }
        peak = std::max(peak, kept + within + each->working_bytes);
      }
    }
    return peak + (in_flight - 1) * kept;
  }

  std::vector<Activation> activations_;
  std::vector<double> wanted_before_;  // By cut.
  std::vector<double> working_;        // By node.
  double least_room_ = 0;
};

}  // namespace

std::vector<int> ends_of_blocks(std::span<const Activation> activations, int begin, int end,
                                double in_flight) {
  std::vector<int> ends = BlockCutter(activations, begin, end).best(in_flight);
  for (int& each : ends) each += begin;
  return ends;
}

}  // namespace graphshard
