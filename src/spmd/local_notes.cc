#include "spmd/local_notes.h"

#include "sharding/propagation.h"
#include "sharding/shard_size.h"

namespace graphshard {

void LocalNotes::note_shard(Value local, const Dims& sizes, const Layout& layout) {
  double bytes = element_bytes(local.type()) * symbols_.estimate_elements(sizes);
  for (const auto& [d, split] : layout.cuts()) {
    if (d >= std::ssize(sizes)) continue;  // The layout is that of what a handle holds.
    bytes *= largest_share(symbols_.estimate(sizes[d]), symbols_.estimate(split.unit),
                           mesh_.num_shards(split.axes));
  }
  bytes_[local] = std::min(kMostBytes, std::round(bytes));
}

void LocalNotes::note_source(const Graph& local, const Node& global) {
  sources_[&local].push_back({local.id_limit(), &global});
}

std::optional<double> LocalNotes::bytes_of(Value local) const {
  const auto found = bytes_.find(local);
  return found == bytes_.end() ? std::nullopt : std::optional(found->second);
}

const LocalNotes::Kernel* LocalNotes::kernel_of(const Node& local) const {
  const auto found = kernels_.find(&local);
  return found == kernels_.end() ? nullptr : &found->second;
}

Origin LocalNotes::origin_of(const Node& local) const {
  const Origin own = local.origin();
  const auto sources = sources_.find(&local.graph());
  // A node that was given no origin names its own function.
  if (own.function != local.graph().function()->name() || sources == sources_.end()) return own;
  const auto next = std::partition_point(sources->second.begin(), sources->second.end(),
                                         [&](Source s) { return s.first_id <= local.id(); });
  return next == sources->second.begin() ? own : std::prev(next)->global->origin();
}

}  // namespace graphshard
