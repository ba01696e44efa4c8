// Collectives, tensor by tensor, among devices that do not all share memory: for CPUs, and for what
// no bucket holds. They go in levels: within a site (a process's CPUs, or one GPU), within a host,
// and only then between hosts, which a tensor reaches once each.

#include "backend/tensorflow/replica_group.h"

namespace graphshard {
namespace {

// Above this, it pays for every site to sum a part, rather than for one to sum it all.
constexpr int64_t kLargestCentralSum = 1 << 20;

// `send(from)` gives a bundle for each receiver. Returns, for each receiver, those of all senders.
template <typename Send>
std::vector<std::vector<Bundle>> send_all(int senders, const Send& send) {
  std::vector<std::vector<Bundle>> arrived;
  for (int from = 0; from < senders; ++from) {
    const std::vector<Bundle> sent = send(from);
    arrived.resize(sent.size());
    for (size_t to = 0; to < sent.size(); ++to) arrived[to].push_back(sent[to]);
  }
  return arrived;
}

class SiteCollective {
 public:
  explicit SiteCollective(const ReplicaGroup& group) : group_(group), results_(group.size()) {
    std::map<int, int> site_numbers;
    std::map<std::string_view, int> host_numbers;
    for (int place = 0; place < group.size(); ++place) {
      const int device = group.device(place);
      const int host =
          host_numbers.try_emplace(group.target().hosts[device], hosts_.size()).first->second;
      if (host == std::ssize(hosts_)) hosts_.emplace_back();
      const auto [site, is_new] =
          site_numbers.try_emplace(group.target().sites[device], sites_.size());
      if (is_new) {
        hosts_[host].push_back(site->second);
        sites_.emplace_back();
      }
      sites_[site->second].push_back(place);
      host_of_place_.push_back(host);
    }
  }

  std::vector<Bundle> run() {
    const Node& first = *group_.nodes()[0];
    if (first.is(kAllReduceOp)) all_reduce();
    if (first.is(kReduceScatterOp)) reduce_scatter();
    if (first.is(kAllGatherOp)) all_gather();
    if (first.is(kAllToAllOp)) all_to_all();
    return std::move(results_);
  }

 private:
  using PerSite = std::vector<Bundle>;

  int num_sites() const { return static_cast<int>(sites_.size()); }
  int leader(int site) const { return sites_[site][0]; }
  // A host's sites take turns at doing its share for the places of other hosts.
  int delegate(const std::vector<int>& host, int place) const {
    return leader(host[place % host.size()]);
  }
  bool is_on(const std::vector<int>& host, int place) const {
    return &host == &hosts_[host_of_place_[place]];
  }

  void give(int site, const Bundle& result) {
    for (const int place : sites_[site]) results_[place] = result;
  }

  Bundle reduce_within(int site) const {
    const auto terms = mapped(sites_[site], [&](int place) { return group_.operand(place); });
    return group_.reduce(leader(site), terms, group_.reductions());
  }

  Bundle reduce_at(int place, const PerSite& terms, const std::vector<Reduction>& how) const {
    std::vector<Bundle> arriving;
    for (const std::vector<int>& host : hosts_) {
      std::vector<Bundle> own = mapped(host, [&](int site) { return terms[site]; });
      if (!is_on(host, place)) own = {group_.reduce(delegate(host, place), own, how)};
      arriving.insert(arriving.end(), own.begin(), own.end());
    }
    return group_.reduce(place, arriving, how);
  }

  // Where each site reads what `place` has.
  PerSite broadcast(int place, const Bundle& bundle) const {
    const auto pass_on = [](Builder& b, const std::vector<Value>& args) {
      return mapped(args, [&](Value arg) { return b.op("Identity", {arg}); });
    };
    PerSite copies(sites_.size());
    for (const std::vector<int>& host : hosts_) {
      const Bundle near = is_on(host, place) || host.size() == 1
                              ? bundle
                              : group_.run(delegate(host, place), "relay", {bundle}, pass_on);
      for (const int site : host) copies[site] = near;
    }
    return copies;
  }

  // A part for each site. Parts that begin on a boundary are views, and cost no copy.
  std::vector<Bundle> cut_evenly(int site, const Bundle& buffers) const {
    constexpr int64_t kAlignment = 64;
    const auto body = [&](Builder& b, const std::vector<Value>& args) {
      const auto number = [&](int64_t value) { return b.integer(value, DataType::kInt64); };
      std::vector<Value> outputs(args.size() * sites_.size());
      for (size_t i = 0; i < args.size(); ++i) {
        const Value size = b.op("Size", {args[i]}, {{"out_type", attr::type(DataType::kInt64)}});
        const Value blocks = b.op("FloorDiv", {size, number(kAlignment * num_sites())});
        std::vector<Value> sizes(sites_.size() - 1, b.op("Mul", {blocks, number(kAlignment)}));
        sizes.push_back(number(-1));
        const std::vector<Value> parts = cut(b, args[i], b.op("Pack", sizes), 0, sizes.size());
        for (size_t to = 0; to < parts.size(); ++to) outputs[to * args.size() + i] = parts[to];
      }
      return outputs;
    };
    return unflatten(group_.run(leader(site), fmt::format("cut {}", num_sites()), {buffers}, body),
                     sites_.size());
  }

  PerSite reduce_in_parts(const PerSite& buffers) const {
    const auto terms =
        send_all(num_sites(), [&](int site) { return cut_evenly(site, buffers[site]); });
    const auto arrived = send_all(num_sites(), [&](int owner) {
      const Bundle sum = reduce_at(leader(owner), terms[owner], group_.buffer_reductions());
      return broadcast(leader(owner), sum);
    });
    PerSite totals;
    for (int site = 0; site < num_sites(); ++site)
      totals.push_back(group_.join(leader(site), arrived[site]));
    return totals;
  }

  // All sites get the same bits: a sum is made in one place, or has just two terms.
  PerSite reduce_everywhere(const PerSite& buffers) const {
    const std::vector<Reduction>& how = group_.buffer_reductions();
    if (num_sites() == 2)
      return {group_.reduce(leader(0), buffers, how), group_.reduce(leader(1), buffers, how)};
    double bytes = 0;
    for (const Node* node : group_.nodes())
      bytes += static_cast<double>(node->attr(kBytesAttr).integer());
    return bytes > kLargestCentralSum ? reduce_in_parts(buffers)
                                      : broadcast(0, reduce_at(0, buffers, how));
  }

  void all_reduce() {
    PerSite buffers;
    PerSite shapes;
    for (int site = 0; site < num_sites(); ++site) {
      Packed packed = group_.pack(leader(site), reduce_within(site));
      buffers.push_back(std::move(packed.buffers));
      shapes.push_back(std::move(packed.shapes));
    }
    const PerSite totals = reduce_everywhere(buffers);
    for (int site = 0; site < num_sites(); ++site)
      give(site, group_.unpack(leader(site), {totals[site], shapes[site]}));
  }

  void reduce_scatter() {
    const auto terms = send_all(
        num_sites(), [&](int site) { return group_.scatter(leader(site), reduce_within(site)); });
    for (int place = 0; place < group_.size(); ++place)
      results_[place] = reduce_at(place, terms[place], group_.reductions());
  }

  void all_gather() {
    const auto arrived =
        send_all(group_.size(), [&](int place) { return broadcast(place, group_.operand(place)); });
    for (int site = 0; site < num_sites(); ++site)
      give(site, group_.join(leader(site), arrived[site], "dimension"));
  }

  void all_to_all() {
    const auto arrived = send_all(
        group_.size(), [&](int from) { return group_.scatter(from, group_.operand(from)); });
    for (int place = 0; place < group_.size(); ++place)
      results_[place] = group_.join(place, arrived[place], "joined_dimension");
  }

  const ReplicaGroup& group_;
  std::vector<std::vector<int>> sites_;  // The places of each.
  std::vector<std::vector<int>> hosts_;  // The sites of each.
  std::vector<int> host_of_place_;
  std::vector<Bundle> results_;
};

}  // namespace

std::vector<Bundle> collective_between_sites(const ReplicaGroup& group) {
  return SiteCollective(group).run();
}

}  // namespace graphshard
