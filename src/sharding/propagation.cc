#include "sharding/propagation.h"

#include <queue>

#include "ops/kernels.h"
#include "ops/traits.h"
#include "sharding/assignment.h"

namespace graphshard {

// Layouts only ever gain axes, so this ends. The result does not hang on the order of the nodes:
// ops that pass layouts through go before those that reduce, and all that agrees is settled before
// any conflict, the largest first and by cost.
class Propagation {
 public:
  explicit Propagation(Layouts& layouts) : layouts_(layouts) {}

  void run(const GivenLayouts& given) {
    add_containers();
    slot_of_value_.resize(facts_.num_values());
    links_.reserve(facts_.num_values());
    layouts_.causes_.reserve(facts_.num_values());
    for (const Entry& entry : facts_.program().entries) {
      for (Node* arg : entry.function->args()) add_slot(arg->output());
      add_region(*entry.function);
    }
    index_links();
    // Batches go first. Else a weight's layout could reach activations that the batch has not.
    for (const auto& variable : given.variables) slots_[variable.subject].is_given = true;
    for (const auto& [tensor, layout, source] : given.tensors)
      give(slot(tensor), can_be_cut(tensor.type()) ? layout : Layout(), source);
    settle();
    if (given.batch_axis >= 0) split_batches_again(given);
    for (const auto& [variable, layout, source] : given.variables) give(variable, layout, source);
    settle();
    if (selects_rows_) split_batches_of_routes();
    split_dense_gradients();
    if (!given.update.axes.empty()) shard_update(given.update);
    if (!given.sequence_axes.empty()) layouts_.split_sequences(given.sequence_axes);
  }

  // Cuts that are not plain take no part in propagation, so they come when all has settled.
  void refine() {
    if (!joins_.empty()) layouts_.interleave_parts(joins_);
    if (selects_rows_ && mesh_.time_axis().empty()) layouts_.give_rows_to_experts();
  }

 private:
  using Slot = Layouts::Slot;
  static constexpr uint64_t kAllDimensions = ~uint64_t{0};

  // A node, or two slots that are best laid out alike.
  struct Link {
    const Node* node;
    const Rule* rule;
    uint32_t first_slot;  // In `link_slots_`.
    int num_operands;
    bool reduces = false;
    bool is_queued = false;
    bool is_conflict = false;
    bool is_in_update = false;
  };

  uint32_t slot(Value value) const { return layouts_.slot_of(value); }
  std::span<const uint32_t> slots_of(const Link& link) const {
    return {link_slots_.data() + link.first_slot, link.rule->tensors.size()};
  }
  bool is_container(uint32_t number) const {
    return static_cast<int>(number) < facts_.containers().size();
  }

  void add_containers() {
    const ContainerTable& containers = facts_.containers();
    slots_.reserve(containers.size() + facts_.num_values());
    for (int c = 0; c < containers.size(); ++c) {
      slots_.push_back({&facts_.element(c).dims});
      if (containers.stays_whole(c)) slots_.back().whole_dimensions = kAllDimensions;
    }
  }

  void add_slot(Value value) {
    const Facts& known = facts_.of(value);
    if (known.is_handle()) return share(value, facts_.containers().root(known.container));
    share(value, static_cast<uint32_t>(slots_.size()));
    // Sizes and indices are needed replicated, and are too small to be worth splitting.
    slots_.push_back({&known.dims, LayoutPool::replicated(),
                      known.has_contents ? kAllDimensions : 0, element_bytes(value.type())});
  }

  void share(Value value, uint32_t number) { slot_of_value_[facts_.number(value)] = number; }

  void add_region(Function& region) {
    for (Node* node : facts_.order(region.body())) {
      if (is_interface(*node)) continue;
      if (node->is("ReadVariableOp") && facts_.of(node->input(0)).is_handle() &&
          !facts_.containers().stays_whole(facts_.of(node->input(0)).container)) {
        share(node->output(), slot(node->input(0)));
        continue;
      }
      for (int i = 0; i < node->num_outputs(); ++i) add_slot(node->output(i));
      has_regions(*node) ? add_regions_of(*node) : add_node(*node);
    }
  }

  void add_regions_of(Node& owner) {
    const int carried = num_carried(owner);
    for (Function* region : regions_of(owner)) {
      for (int i = 0; i < std::ssize(region->args()); ++i) {
        const Value operand = owner.input(operand_for_arg(owner, i));
        share(region->args()[i]->output(), slot(i < carried ? owner.output(i) : operand));
        if (i < carried && !is_manual(owner)) tie(operand, owner.output(i), false);
      }
      add_region(*region);
      for (int i = 0; i < owner.num_outputs() && !is_manual(owner); ++i)
        tie(region->results()[i]->input(0), owner.output(i), carried == 0);
    }
  }

  void tie(Value source, Value target, bool is_in_update) {
    const Dims& sizes = *slots_[slot(target)].sizes;
    if (slot(source) == slot(target) || sizes.size() != slots_[slot(source)].sizes->size()) return;
    Rule& rule = ties_.emplace_back();
    rule.tensors.resize(2);
    for (const Dim size : sizes) {
      for (auto& tensor : rule.tensors) tensor.push_back(static_cast<int8_t>(rule.factors.size()));
      // The size may change on the way, so a unit of one side need not suit the other.
      rule.factors.push_back({.size = size, .resizes = *slots_[slot(source)].sizes != sizes});
    }
    links_.push_back({target.node, &rule, static_cast<uint32_t>(link_slots_.size()), 1});
    links_.back().is_in_update = is_in_update;
    link_slots_.insert(link_slots_.end(), {slot(source), slot(target)});
  }

  void add_node(Node& node) {
    const Rule& rule = facts_.rule(node);
    if (rule.takes_any_layout || (facts_.runs_once(node) && !node.has_attr(kOnceAttr))) return;
    selects_rows_ |= !rule.handler.empty() && has_trait(node, kSelectsRows);
    if (rule.factors.empty() && rule.handles.empty() && rule.handler.empty()) return;
    Link link{&node, &rule, static_cast<uint32_t>(link_slots_.size()), node.num_inputs()};
    if (rule.handler == "unsorted_segments") segment_sums_.push_back(slot(node.output()));
    link.is_in_update = layouts_.is_in_update(node);
    for (int t = 0; t < std::ssize(rule.tensors); ++t)
      link_slots_.push_back(slot(tensor_of(node, t)));
    for (const Factor& factor : rule.factors) {
      link.reduces |= factor.reduction != Reduction::kNone;
      if (factor.parts > 1) joins_.push_back(&node);
    }
    // A container cannot be resharded for one op, so what any of its ops needs unsplit stays so.
    for (int t = 0; t < std::ssize(rule.tensors); ++t) {
      const uint32_t number = link_slots_[link.first_slot + t];
      if (!is_container(number) || !rule.holds_elements(t) ||
          !facts_.of(tensor_of(node, t)).is_handle())
        continue;
      for (int d = 0; d < std::ssize(*slots_[number].sizes) && d < Slot::kMostDimensions; ++d) {
        if (rule.factor_of(t, d) == kWhole) slots_[number].whole_dimensions |= uint64_t{1} << d;
      }
    }
    if (!rule.factors.empty()) links_.push_back(link);
  }

  void index_links() {
    first_link_.assign(slots_.size() + 1, 0);
    for (const Link& link : links_) {
      for (const uint32_t number : slots_of(link)) ++first_link_[number];
    }
    std::partial_sum(first_link_.begin(), first_link_.end(), first_link_.begin());
    slot_links_.resize(first_link_.back());
    for (auto index = static_cast<uint32_t>(links_.size()); index-- > 0;) {
      for (const uint32_t number : slots_of(links_[index]))
        slot_links_[--first_link_[number]] = index;
    }
  }

  void give(uint32_t number, Layout layout, LayoutSource source) {
    // No rule has a factor for a dimension of 1, so no op could work on it split.
    for (int d = 0; d < std::ssize(*slots_[number].sizes); ++d) {
      if ((*slots_[number].sizes)[d].is(1)) layout.set(d, {});
    }
    // A sharded update only adds axes; the others keep their causes.
    const uint32_t kept = is_sharding_update_ ? slots_[number].layout->split_axes() : 0;
    const uint32_t axes = layout.split_axes() & ~kept;
    if (axes != 0 || !is_sharding_update_) layouts_.causes_.push_back({number, axes, source});
    slots_[number].layout = pool_.intern(layout.plain());
    slots_[number].is_given = true;
    wake(number);
  }

  void wake(uint32_t number) {
    for (uint32_t at = first_link_[number]; at < first_link_[number + 1]; ++at) {
      Link& link = links_[slot_links_[at]];
      if ((is_sharding_update_ && !link.is_in_update) || std::exchange(link.is_queued, true))
        continue;
      link.reduces ? reducing_.push(slot_links_[at]) : passing_.push_back(slot_links_[at]);
    }
  }

  void settle() {
    while (!passing_.empty() || !reducing_.empty() || !conflicts_.empty()) {
      if (!passing_.empty()) {
        const uint32_t index = passing_.front();
        passing_.pop_front();
        visit(index, false);
      } else if (!reducing_.empty()) {
        const uint32_t index = reducing_.top();
        reducing_.pop();
        visit(index, false);
      } else {
        const uint32_t index = ~conflicts_.top().second;
        conflicts_.pop();
        visit(index, true);
      }
    }
  }

  void visit(uint32_t index, bool settles_conflict) {
    Link& link = links_[index];
    (settles_conflict ? link.is_conflict : link.is_queued) = false;
    tensors_.clear();
    for (const uint32_t number : slots_of(link)) {
      const Slot& known = slots_[number];
      tensors_.push_back({known.sizes, known.layout, known.element_bytes});
    }
    const auto& [assignment, offered] =
        choices_.choose(*link.rule, tensors_, link.num_operands, !settles_conflict);
    if (!assignment) {
      const AssignmentChooser chooser(*link.rule, tensors_, link.num_operands, mesh_,
                                      facts_.symbols());
      double bytes = 0;
      for (int t = 0; t < std::ssize(tensors_); ++t) bytes += chooser.bytes_of(t);
      if (!std::exchange(link.is_conflict, true)) conflicts_.emplace(bytes, ~index);
      return;
    }
    // Its own changes need no second visit.
    const bool was_queued = std::exchange(link.is_queued, true);
    for (int t = 0; t < std::ssize(tensors_); ++t) {
      const uint32_t number = slots_of(link)[t];
      const Layout* layout = t == 0 ? without_needless_cuts(link, offered[t]) : offered[t];
      for (uint32_t gained = extend(number, layout); gained != 0; gained &= gained - 1) {
        const uint32_t axis = gained & -gained;
        layouts_.causes_.push_back(
            {number, axis, {}, giver_of(axis, link, *assignment), link.node});
      }
    }
    link.is_queued = was_queued;
  }

  // Shards of a tile, or of a slice of what is stored or fed, are best made of the whole operand.
  const Layout* without_needless_cuts(const Link& link, const Layout* offered) {
    const std::string_view handler = link.rule->handler;
    const bool is_slice = handler == "slice" || handler == "strided_slice";
    if (handler != "tile" && !(is_slice && (is_container(slots_of(link)[0]) ||
                                            link.node->input(0).node->has_attr(kFedShapeAttr))))
      return offered;
    Layout layout = *offered;
    for (const Layout::Cut& cut : offered->cuts()) {
      if (link.rule->factors[link.rule->factor_of(0, cut.dimension)].resizes)
        layout.set(cut.dimension, {});
    }
    return pool_.intern(layout);
  }

  // The first slot that asks for an axis of the assignment, given as a mask.
  uint32_t giver_of(uint32_t axis, const Link& link, const Assignment& assignment) const {
    for (int t = 0; t < std::ssize(tensors_); ++t) {
      for (const auto& [d, split] : tensors_[t].layout->cuts()) {
        const int factor = link.rule->factor_of(t, d);
        if (factor != kWhole && (split.axes.mask() & assignment[factor].axes.mask() & axis) != 0)
          return slots_of(link)[t];
      }
    }
    return 0;
  }

  void offer(uint32_t number, const Layout& layout, LayoutSource source, uint32_t neighbour = 0) {
    if (const uint32_t gained = extend(number, pool_.intern(layout.plain())); gained != 0)
      layouts_.causes_.push_back({number, gained, source, neighbour});
  }

  // Returns the axes that the slot has gained.
  uint32_t extend(uint32_t number, const Layout* offered) {
    Slot& known = slots_[number];
    if (known.is_given || known.layout == offered || offered->cuts().empty()) return 0;
    const Layout* before = known.layout;
    const bool takes_all = before == LayoutPool::replicated() && known.whole_dimensions == 0 &&
                           !is_container(number) && !offered->is_partial() &&
                           offered->cuts().back().dimension < Slot::kMostDimensions;
    known.layout = takes_all ? offered : pool_.intern(extended(number, *offered));
    if (known.layout == before) return 0;
    wake(number);
    return known.layout->split_axes() & ~before->split_axes();
  }

  Layout extended(uint32_t number, const Layout& offered) const {
    const Slot& known = slots_[number];
    Layout layout = *known.layout;
    for (auto [d, split] : offered.cuts()) {
      const AxisList has = layout.at(d).axes;
      const bool stays_whole =
          d >= Slot::kMostDimensions || (known.whole_dimensions >> d & 1U) != 0;
      if (stays_whole || has == split.axes || !split.axes.starts_with(has)) continue;
      if ((split.axes.after(has.size()).mask() & layout.split_axes()) != 0) continue;
      // A container outlives the symbols of any one region.
      if (is_container(number) && !(split.unit.is_static() && (*known.sizes)[d] != Dim::unknown()))
        split.unit = 1;
      layout.set(d, split);
    }
    return layout;
  }

  // A table's gradient that is made dense only for its norm meets nothing that would split it.
  void split_dense_gradients() {
    if (segment_sums_.empty()) return;
    absl::flat_hash_map<Dims, uint32_t> tables;
    for (uint32_t variable = 0; variable < facts_.program().variables.size(); ++variable) {
      const Slot& table = slots_[variable];
      if (table.sizes->size() > 1 && !table.layout->is_replicated())
        tables.try_emplace(*table.sizes, variable);
    }
    for (const uint32_t number : segment_sums_) {
      const auto table = tables.find(*slots_[number].sizes);
      if (table != tables.end()) offer(number, *slots_[table->second].layout, {}, table->second);
    }
    settle();
  }

  void shard_update(const ShardedUpdate& update) {
    is_sharding_update_ = true;
    const std::vector<bool> was_given = mapped(slots_, &Slot::is_given);
    layouts_.plain_layouts_ = mapped(slots_, &Slot::layout);
    for (Slot& known : slots_) known.is_given = true;
    for (size_t value = 0; value < update.parts.size(); ++value) {
      const uint32_t number = slot_of_value_[value];
      if (update.parts[value] != ShardedUpdate::Part::kPlain && !is_container(number))
        slots_[number].is_given = was_given[number];
    }
    for (const auto& [variable, layout] : update.variables) give(variable, layout, update.source);
    settle();
    for (const auto& [tensor, layout] : update.tensors) offer(slot(tensor), layout, update.source);
    settle();
    split_dense_gradients();
    for (size_t number = 0; number < slots_.size(); ++number)
      slots_[number].is_given = was_given[number];
  }

  // A batch that was parsed, looked up or otherwise handled replicated is split again where it
  // meets weights: in a product, along the rows of an operand that comes from the inputs.
  void split_batches_again(const GivenLayouts& given) {
    std::vector<bool> is_from_batch(facts_.num_values());
    for (const auto& [tensor, layout, source] : given.tensors) {
      is_from_batch[facts_.number(tensor)] = layout.at(0).axes.mask() == 1U << given.batch_axis;
    }
    for (const Entry& entry : facts_.program().entries) {
      // An input of unknown rank cannot be split itself.
      for (Node* arg : entry.function->args()) {
        if (entry.is_signature && !facts_.of(arg->output()).has_rank)
          is_from_batch[facts_.number(arg->output())] = true;
      }
      split_batches_in(*entry.function, is_from_batch, AxisList::of({given.batch_axis}));
    }
  }

  // No rule ties the rows that come back from experts to those that went.
  void split_batches_of_routes() {
    for (const auto& [batch, axes] : layouts_.batches_of_routes()) {
      Layout by_rows;
      by_rows.set(0, {axes});
      if (slots_[slot(batch)].layout->is_replicated())
        offer(slot(batch), by_rows, {LayoutSource::Kind::kBatch});
    }
    settle();
  }

  void split_batches_in(Function& region, std::vector<bool>& is_from_batch, AxisList axis) {
    for (Node* node : facts_.order(region.body())) {
      const auto from_batch = [&](Value value) -> bool {
        return is_from_batch[facts_.number(value)];
      };
      if (std::ranges::none_of(node->inputs(), from_batch)) continue;
      for (int i = 0; i < node->num_outputs(); ++i)
        is_from_batch[facts_.number(node->output(i))] = true;
      for (Function* inner : regions_of(*node)) {
        for (int i = 0; i < std::ssize(inner->args()); ++i) {
          is_from_batch[facts_.number(inner->args()[i]->output())] =
              i < num_carried(*node) || from_batch(node->input(operand_for_arg(*node, i)));
        }
        split_batches_in(*inner, is_from_batch, axis);
      }
      if (has_regions(*node) || node->num_inputs() != 2 || node->num_outputs() != 1) continue;
      const Rule& rule = facts_.rule(*node);
      const int rows = rule.factor_of(0, 0);
      const bool is_product = is_contraction(*node) || rule.handler == "window";
      if (!is_product || rows == kWhole || rule.factor_of(2, 0) != rows ||
          !from_batch(node->input(0)))
        continue;
      const uint32_t used = slots_[slot(node->input(0))].layout->split_axes() |
                            slots_[slot(node->input(1))].layout->split_axes();
      if ((used & axis.mask()) != 0) continue;
      Layout by_rows;
      by_rows.set(0, {axis});
      offer(slot(node->output()), by_rows, {LayoutSource::Kind::kBatch});
      settle();
    }
  }

  Layouts& layouts_;
  ProgramFacts& facts_ = layouts_.facts_;
  const Mesh& mesh_ = layouts_.mesh_;
  std::vector<Slot>& slots_ = layouts_.slots_;
  std::vector<uint32_t>& slot_of_value_ = layouts_.slot_of_value_;
  LayoutPool& pool_ = *layouts_.pool_;
  Choices choices_ = {mesh_, facts_.symbols(), pool_};
  std::deque<Rule> ties_;
  std::vector<Link> links_;
  std::vector<uint32_t> link_slots_;
  std::vector<uint32_t> first_link_;  // For each slot, into `slot_links_`.
  std::vector<uint32_t> slot_links_;
  std::deque<uint32_t> passing_;
  std::priority_queue<uint32_t, std::vector<uint32_t>, std::greater<>> reducing_;
  std::priority_queue<std::pair<double, uint32_t>> conflicts_;
  std::vector<LaidOutTensor> tensors_;
  std::vector<uint32_t> segment_sums_;
  std::vector<Node*> joins_;
  bool selects_rows_ = false;
  bool is_sharding_update_ = false;
};

Layouts::Layouts(ProgramFacts& facts, const Mesh& mesh, const GivenLayouts& given)
    : facts_(facts), mesh_(mesh), update_axes_(given.update.axes), parts_(given.update.parts) {
  Propagation propagation(*this);
  propagation.run(given);
  const AxisList time = mesh.time_axis();
  if (!time.empty() && given.batch_axis != time[0]) cut_into_micro_batches(given);
  propagation.refine();
  give_ops(given.ops);
}

}  // namespace graphshard
