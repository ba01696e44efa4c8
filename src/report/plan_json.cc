#include <cmath>

#include "report/json.h"
#include "report/plan_report.h"
#include "report/summary.h"
#include "report/summary_json.h"

namespace graphshard {
namespace {

constexpr int kReportVersion = 1;

// Unlike braces, it never mistakes an object for a list of pairs, or the reverse.
Json object(std::initializer_list<std::pair<const char*, Json>> members) {
  Json made = Json::object();
  auto& fields = made.get_ref<Json::object_t&>();
  fields.reserve(members.size());
  for (const auto& [key, value] : members) fields.emplace_back(key, value);
  return made;
}

Json rounded_bytes(double bytes) { return std::llround(std::min(bytes, 1e18)); }

Json number_or_null(int number) { return number < 0 ? Json() : Json(number); }

std::string_view source_name(LayoutSource::Kind kind) {
  using Kind = LayoutSource::Kind;
  static const std::map<Kind, std::string_view> kNames = {{Kind::kRule, "layout"},
                                                          {Kind::kModel, "model"},
                                                          {Kind::kBatch, "batch"},
                                                          {Kind::kUnused, "unused"},
                                                          {Kind::kSearch, "search"},
                                                          {Kind::kShardUpdate, "shard-update"},
                                                          {Kind::kShardWeights, "shard-weights"}};
  return kNames.at(kind);
}

// No more points than a chart can show. Each run of moments keeps its fullest, so the peak stays.
std::vector<Estimate::Moment> thinned(const std::vector<Estimate::Moment>& timeline) {
  constexpr size_t kMostMoments = 1000;
  const size_t run = timeline.size() / kMostMoments + 1;
  std::vector<Estimate::Moment> kept;
  for (size_t i = 0; i < timeline.size(); ++i) {
    if (i % run == 0) kept.push_back(timeline[i]);
    if (timeline[i].live_bytes > kept.back().live_bytes) kept.back() = timeline[i];
  }
  return kept;
}

class ReportWriter {
 public:
  explicit ReportWriter(const PlanReport& report) : report_(report), mesh_(report.mesh) {}

  Json run() {
    const ShardSummary& summary = report_.summary;
    Json all =
        object({{"format", "graphshard report"},
                {"version", kReportVersion},
                {"model", report_.model},
                {"output", summary.output.empty() ? Json() : Json(summary.output)},
                {"hardware", object({{"name", report_.hardware.name},
                                     {"memory_bytes", rounded_bytes(report_.hardware.memory)}})},
                {"batch", std::llround(report_.batch)},
                {"notes", summary.notes}});
    all["mesh"] = array_of(mesh_.axes(), [](const Mesh::Axis& axis) {
      return object({{"name", axis.name}, {"size", axis.size}});
    });
    all["devices"] = array_of(summary.devices, [](const ShardSummary::Device& device) {
      return object({{"name", device.name}, {"variable_bytes", device.variable_bytes}});
    });
    all.update(step_json(summary));
    all["signatures"] = array_of(report_.signatures, [&](const auto& s) { return signature(s); });
    all["whole_ops"] = replicated_ops();
    int row = 0;  // The variables are the first tensors.
    all["variables"] = array_of(summary.variables, [&](const ShardSummary::Variable& variable) {
      return object({{"name", variable.name},
                     {"bytes", variable.bytes},
                     {"first_device_only", variable.is_on_first_device_only},
                     {"stage", number_or_null(variable.stage)},
                     {"tensor", row++}});
    });
    all["tensors"] = array_of(report_.tensors.rows, [&](const auto& one) { return tensor(one); });
    all["causes"] = array_of(report_.tensors.causes, [&](const auto& c) { return cause(c); });
    all["layouts"] = array_of(layouts_, [&](const Layout* each) { return layout(*each); });
    return all;
  }

 private:
  Json axis_names(AxisList axes) const {
    return array_of(axes.to_vector(), [&](int64_t axis) { return mesh_.axes()[axis].name; });
  }

  Json signature(const PlanReport::Signature& signature) const {
    const Estimate& estimate = *signature.estimate;
    Json made = object({{"key", signature.key},
                        {"seconds", estimate.seconds()},
                        {"compute_seconds", estimate.compute_seconds},
                        {"exchange_seconds", estimate.collective_seconds}});
    made["peak_bytes"] = array_of(estimate.peak_bytes, rounded_bytes);
    made["timeline"] = array_of(thinned(estimate.timeline), [](const Estimate::Moment& moment) {
      return object({{"seconds", moment.seconds},
                     {"live_bytes", rounded_bytes(moment.live_bytes)},
                     {"node", scoped_name(moment.origin)}});
    });
    made["at_peak"] = array_of(estimate.at_peak, [](const Estimate::LiveTensor& live) {
      return object({{"node", scoped_name(live.origin)}, {"bytes", rounded_bytes(live.bytes)}});
    });
    std::vector<Estimate::Collective> collectives = estimate.collectives;
    std::ranges::stable_sort(collectives, std::greater(), &Estimate::Collective::seconds);
    const bool has_stages = estimate.stages.size() > 1;
    made["exchanges"] = array_of(collectives, [&](const Estimate::Collective& collective) {
      return object({{"kind", collective_kind(collective.op)},
                     {"axes", axis_names(collective.axes)},
                     {"bytes", rounded_bytes(collective.bytes)},
                     {"times", collective.times},
                     {"seconds", collective.seconds},
                     {"stage", number_or_null(has_stages ? collective.stage : -1)},
                     {"nodes", array_of(collective.origins, scoped_name)}});
    });
    add_step(signature, made);
    return made;
  }

  void add_step(const PlanReport::Signature& signature, Json& made) const {
    const ShardSummary& summary = report_.summary;
    const ShardSummary::Estimate& told = summary.estimates[&signature - report_.signatures.data()];
    made["idle_seconds"] = told.idle_seconds;
    made["recomputed_seconds"] = told.recomputed_seconds;
    made["share_of_peak"] = told.share_of_peak;
    made["stages"] = stages_json(told);
    made["spans"] = array_of(signature.estimate->spans, [](const Estimate::Span& span) {
      return object({{"stage", span.stage},
                     {"kind", span.kind},
                     {"start", span.start},
                     {"end", span.end},
                     {"micro_batch", number_or_null(span.micro_batch)},
                     {"recomputed_seconds", span.recomputed_seconds}});
    });
    const auto is_own = [&](const auto& barrier) { return barrier.signature == signature.key; };
    made["barriers"] = array_of(filtered(summary.barriers, is_own), barrier_json);
    made["recomputed"] = array_of(signature.estimate->recomputed, [](const auto& each) {
      return object(
          {{"node", scoped_name(each.origin)}, {"op", each.op}, {"seconds", each.seconds}});
    });
  }

  Json replicated_ops() const {
    std::vector<ReplicatedOp> ops = report_.program.replicated_ops;
    std::ranges::stable_sort(ops, std::greater(), &ReplicatedOp::gathered_bytes);
    return array_of(ops, [](const ReplicatedOp& op) {
      return object({{"node", scoped_name(op.origin)},
                     {"op", op.op},
                     {"reason", op.reason},
                     {"gathered_bytes", rounded_bytes(op.gathered_bytes)}});
    });
  }

  Json tensor(const TensorTable::Row& row) {
    const auto number_of = [&](const Layout& layout) { return layout_number(layout); };
    const auto& signatures = report_.signatures;
    const auto signature = std::ranges::find(signatures, row.entry, &PlanReport::Signature::entry);
    return object({{"node", row.node},
                   {"output", row.output == TensorTable::kNone ? Json() : Json(row.output)},
                   {"op", row.op},
                   {"type", type_name(row.type)},
                   {"shape", row.shape.dims ? Json(*row.shape.dims) : Json()},
                   {"signature",
                    signature == signatures.end() ? Json() : Json(signature - signatures.begin())},
                   {"layout", number_of(row.layouts[0])},
                   {"resharded", array_of(std::span(row.layouts).subspan(1), number_of)},
                   {"causes", row.causes},
                   {"inputs", row.inputs}});
  }

  Json cause(const TensorTable::Cause& cause) const {
    const bool is_replicated = cause.axis == TensorTable::kNone;
    Json made = object({{"tensor", cause.row},
                        {"axis", is_replicated ? Json() : Json(mesh_.axes()[cause.axis].name)}});
    if (cause.source.kind != LayoutSource::Kind::kNeighbour)
      made["source"] = source_name(cause.source.kind);
    if (!cause.source.text.empty()) made["text"] = cause.source.text;
    if (cause.next != TensorTable::kNone) made["next"] = cause.next;
    if (cause.via != nullptr) made["via"] = scoped_name(cause.via->origin());
    return made;
  }

  static int64_t unit_of(const Split& split) {
    return split.unit.is_static() ? split.unit.scale : 1;
  }

  size_t layout_number(const Layout& layout) {
    std::vector<int64_t> key = {layout.partial_axes(), static_cast<int64_t>(layout.reduction())};
    for (const auto& [d, split] : layout.cuts())
      key.insert(key.end(), {d, split.axes.key(), unit_of(split)});
    const auto [entry, is_new] = layout_numbers_.try_emplace(std::move(key), layouts_.size());
    if (is_new) layouts_.push_back(&layout);
    return entry->second;
  }

  Json layout(const Layout& layout) const {
    const auto cut = [&](const Layout::Cut& each) {
      return object({{"dimension", each.dimension},
                     {"axes", axis_names(each.split.axes)},
                     {"unit", unit_of(each.split)}});
    };
    return object(
        {{"spec", layout.without_partial().to_string(mesh_)},
         {"cuts", array_of(layout.cuts(), cut)},
         {"partial", axis_names(AxisList::of_mask(layout.partial_axes()))},
         {"reduction", layout.is_partial() ? Json(reduction_name(layout.reduction())) : Json()}});
  }

  const PlanReport& report_;
  const Mesh& mesh_;
  std::vector<const Layout*> layouts_;
  std::map<std::vector<int64_t>, size_t> layout_numbers_;
};

}  // namespace

std::string report_json(const PlanReport& report) {
  return json_text(ReportWriter(report).run(), -1) + "\n";
}

}  // namespace graphshard
