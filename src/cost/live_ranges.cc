#include "cost/live_ranges.h"

#include <absl/container/flat_hash_set.h>

#include <cmath>

namespace graphshard {

LiveRanges::Buffer LiveRanges::allocate(double bytes, const Origin& origin) {
  return allocate_since(now_, bytes, origin);
}

LiveRanges::Buffer LiveRanges::allocate_since(int tick, double bytes, const Origin& origin) {
  ranges_.push_back({bytes, origin, stage_, std::min(tick, now_)});
  return static_cast<Buffer>(ranges_.size()) - 1;
}

void LiveRanges::hold(Buffer buffer) {
  if (buffer != kNone) ++ranges_[buffer].references;
}

void LiveRanges::release(Buffer buffer) {
  if (buffer == kNone) return;
  absl::InlinedVector<Buffer, 4> dropped = {buffer};
  while (!dropped.empty()) {
    Range& range = ranges_[dropped.back()];
    dropped.pop_back();
    if (--range.references > 0) continue;
    range.last = std::min(range.last, now_);
    dropped.insert(dropped.end(), range.elements.begin(), range.elements.end());
    range.elements.clear();
  }
}

bool LiveRanges::can_overwrite(Buffer buffer, double bytes) const {
  return buffer != kNone && at(buffer).references == 1 && !at(buffer).is_variable &&
         at(buffer).bytes == bytes;
}

bool LiveRanges::was_made_since(Buffer buffer, int tick) const {
  return buffer != kNone && at(buffer).first >= tick && !at(buffer).is_variable;
}

double LiveRanges::bytes_of(Buffer buffer) const {
  double bytes = at(buffer).bytes;
  for (const Buffer element : at(buffer).elements) bytes += at(element).bytes;
  return bytes;
}

void LiveRanges::keep(Buffer container, Buffer element) {
  if (container == kNone || element == kNone || container == element) return;
  hold(element);
  ranges_[container].elements.push_back(element);
  if (!std::exchange(ranges_[element].is_kept, true)) kept_.push_back(element);
}

void LiveRanges::repeat_kept(size_t first_kept, int tick, double times) {
  for (const Buffer element : std::span(kept_).subspan(first_kept)) {
    if (is_held(element) && was_made_since(element, tick))
      ranges_[element].bytes = std::min(at(element).bytes * times, kMostBytes);
  }
}

void LiveRanges::keep_copies(std::vector<Copies> stored, int tick) {
  std::ranges::stable_sort(stored, {}, &Copies::count);
  absl::flat_hash_set<Buffer> seen;
  while (!stored.empty()) {
    const auto [buffer, count, stage] = stored.back();
    stored.pop_back();
    if (!was_made_since(buffer, tick) || !is_held(buffer) || !seen.insert(buffer).second) continue;
    for (const Buffer element : at(buffer).elements) stored.push_back({element, count, stage});
    const Origin origin = at(buffer).origin;
    const Buffer copies =
        allocate_since(tick, std::min(count * rounded_bytes(at(buffer)), kMostBytes), origin);
    ranges_[copies].stage = stage;
    hold(copies);
    ranges_[buffer].elements.push_back(copies);
  }
}

void LiveRanges::give_to_variable(Buffer buffer) {
  ranges_[buffer].is_variable = true;
  ranges_[buffer].last = std::min(at(buffer).last, now_);
}

void LiveRanges::take_from_variable(Buffer buffer, double bytes, const Origin& origin) {
  const Buffer rest = allocate(bytes, origin);
  hold(rest);
  ranges_[buffer].elements.push_back(rest);
}

double LiveRanges::rounded_bytes(const Range& range) const {
  return granule_ > 0 ? std::ceil(range.bytes / granule_) * granule_ : range.bytes;
}

std::vector<double> LiveRanges::peak_by_stage(int stages) const {
  if (stages == 1) return {std::ranges::max(bytes_by_tick(0))};
  // At one tick, what ends comes before what begins.
  std::vector<std::tuple<int, double, int>> changes;
  for (const Range& range : ranges_) {
    if (range.bytes == 0) continue;
    changes.emplace_back(range.first, rounded_bytes(range), range.stage);
    changes.emplace_back(std::min(range.last, now_) + 1, -rounded_bytes(range), range.stage);
  }
  std::ranges::sort(changes);
  std::vector<long double> live(stages);
  std::vector<double> peaks(stages);
  for (const auto& [tick, bytes, stage] : changes) {
    for (int s = std::max(stage, 0); s < (stage == kAllStages ? stages : stage + 1); ++s)
      peaks[s] = std::max(peaks[s], static_cast<double>(live[s] += bytes));
  }
  return peaks;
}

std::vector<double> LiveRanges::bytes_by_tick(int stage) const {
  // Sums in extended precision, so that a huge tensor's end leaves no rounding behind.
  std::vector<long double> changes(now_ + 2);
  for (const Range& range : ranges_) {
    const double bytes = range.is_on(stage) ? rounded_bytes(range) : 0;
    changes[range.first] += bytes;
    changes[std::min(range.last, now_) + 1] -= bytes;
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return {changes.begin(), changes.end() - 1};
}

std::vector<Estimate::LiveTensor> LiveRanges::largest_at(int tick, int stage, size_t most) const {
  std::vector<Estimate::LiveTensor> live;
  for (const Range& range : ranges_) {
    if (range.is_on(stage) && range.first <= tick && tick <= range.last && range.bytes > 0)
      live.push_back({range.origin, range.bytes});
  }
  std::ranges::stable_sort(live, std::greater(), &Estimate::LiveTensor::bytes);
  live.resize(std::min(live.size(), most));
  return live;
}

}  // namespace graphshard
