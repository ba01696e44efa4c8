// A fused kernel holds several matrices side by side, such as those for queries, keys and values,
// and its product is cut into equal parts. If each device has a piece of each matrix, it has its
// shard of each part too, and nothing needs to be sent.
#include "sharding/propagation.h"

namespace graphshard {
namespace {

using Dimension = std::pair<uint32_t, int>;  // Of a slot.

// The split dimensions that ops tie together.
class DimensionTies {
 public:
  explicit DimensionTies(const Layouts& layouts) : layouts_(layouts) {
    for (const Entry& entry : facts_.program().entries) {
      facts_.walk_nodes({&entry, 1}, [&](Node& node, Node* /*owner*/) {
        has_regions(node) ? add_regions(node) : add_op(node, entry.is_signature);
      });
    }
  }

  // All that are tied to `first`, itself included; none if one of them cannot have so many parts.
  std::vector<Dimension> interleaved_with(Dimension first, int parts) {
    std::vector<Dimension> members;
    if (seen_.insert(first).second) members.push_back(first);
    bool is_possible = true;
    for (size_t next = 0; next < members.size(); ++next) {
      const Ties& own = ties_[members[next]];
      is_possible &= std::ranges::all_of(own.parts, [&](int other) { return other == parts; });
      for (const Dimension& other : own.dimensions) {
        if (seen_.insert(other).second) members.push_back(other);
      }
    }
    return is_possible ? members : std::vector<Dimension>();
  }

 private:
  struct Ties {
    std::vector<Dimension> dimensions;
    std::vector<int> parts;  // That its ops ask for.
  };

  void tie(Value a, int of_a, Value b, int of_b) {
    if (layouts_.of(a).at(of_a) != layouts_.of(b).at(of_b)) return;
    const Dimension first(layouts_.slot_of(a), of_a);
    const Dimension second(layouts_.slot_of(b), of_b);
    ties_[first].dimensions.push_back(second);
    ties_[second].dimensions.push_back(first);
  }

  void add_regions(Node& owner) {
    for (const Value output : owner.outputs()) {
      for (const Layout::Cut& cut : layouts_.of(output).cuts()) {
        const int d = cut.dimension;
        if (output.index < num_carried(owner)) tie(output, d, owner.input(output.index), d);
        for (Function* region : regions_of(owner))
          tie(output, d, region->results()[output.index]->input(0), d);
      }
    }
  }

  // Initialisers and the saver may reshard: they seldom run.
  void add_op(Node& node, bool is_in_signature) {
    const Rule& rule = facts_.rule(node);
    absl::InlinedVector<std::pair<Value, int>, 4> firsts(rule.factors.size());
    for (int t = 0; t < std::ssize(rule.tensors); ++t) {
      const Value tensor = tensor_of(node, t);
      for (const Layout::Cut& cut : layouts_.of(tensor).cuts()) {
        const int d = cut.dimension;
        const int factor = rule.factor_of(t, d);
        if (factor == kWhole) continue;
        const Factor& own = rule.factors[factor];
        const bool is_joined = own.parts > 1 && facts_.laid_out_sizes(tensor)[d] == own.size;
        if (own.parts == 1 && rule.may_interleave(factor, /*parts=*/2)) {
          if (firsts[factor].first) tie(tensor, d, firsts[factor].first, firsts[factor].second);
          firsts[factor] = {tensor, d};
        } else if (is_in_signature) {
          ties_[{layouts_.slot_of(tensor), d}].parts.push_back(is_joined ? own.parts : 1);
        }
      }
    }
  }

  const Layouts& layouts_;
  const ProgramFacts& facts_ = layouts_.facts();
  absl::flat_hash_map<Dimension, Ties> ties_;
  absl::flat_hash_set<Dimension> seen_;
};

}  // namespace

void Layouts::interleave_parts(std::span<Node* const> joins) {
  std::optional<DimensionTies> ties;
  const auto is_variable = [&](Dimension member) {
    return member.first < facts_.program().variables.size();
  };
  // What the user has marked, and the elements of lists, are cut in the plain way.
  const auto stays_plain = [&](Dimension member) {
    return !is_variable(member) && (slots_[member.first].is_given ||
                                    static_cast<int>(member.first) < facts_.containers().size());
  };
  const auto interleave = [&](Dimension joined, Split split) {
    if (!ties) ties.emplace(*this);
    const std::vector<Dimension> members = ties->interleaved_with(joined, split.parts);
    if (std::ranges::none_of(members, is_variable) || std::ranges::any_of(members, stays_plain))
      return;
    const auto change = [&](const Layout*& layout, Dimension member) {
      if (layout->at(member.second) != split.plain()) return;
      Layout changed = *layout;
      changed.set(member.second,
                  split.normalized((*slots_[member.first].sizes)[member.second], mesh_));
      layout = pool_->intern(changed);
    };
    for (const Dimension& member : members) {
      change(slots_[member.first].layout, member);
      if (!plain_layouts_.empty()) change(plain_layouts_[member.first], member);
    }
  };
  for (Node* node : joins) {
    const Rule& rule = facts_.rule(*node);
    for (int t = 0; t < std::ssize(rule.tensors); ++t) {
      const Value tensor = tensor_of(*node, t);
      const Layout layout = of(tensor);
      for (auto [d, split] : layout.cuts()) {
        const int factor = rule.factor_of(t, d);
        if (factor == kWhole || facts_.of(tensor).dims[d] != rule.factors[factor].size) continue;
        split.parts = rule.factors[factor].parts;
        if (split.unit.is(1) && split.normalized(rule.factors[factor].size, mesh_).parts > 1 &&
            (split.axes.mask() & mesh_.time_axis().mask()) == 0)
          interleave({slot_of(tensor), d}, split);
      }
    }
  }
}

}  // namespace graphshard
