#include "report/summary_json.h"

namespace graphshard {
namespace {

Json variable_json(const ShardSummary::Variable& v) {
  Json json = {{"name", v.name}, {"shape", v.shape}, {"layout", v.layout}, {"bytes", v.bytes}};
  if (!v.units.empty()) json["units"] = v.units;
  if (!v.parts.empty()) json["parts"] = v.parts;
  if (v.is_on_first_device_only) json["first_device_only"] = true;
  if (v.stage >= 0) json["stage"] = v.stage;
  return json;
}

Json collectives_json(const ShardSummary::Exchanges& e) {
  return {{"signature", e.signature}, {"kind", e.kind},   {"axes", e.axes},
          {"count", e.count},         {"bytes", e.bytes}, {"in_loop", e.in_loop}};
}

Json replicated_op_json(const ShardSummary::WholeOp& w) {
  return {{"node", w.node},     {"op", w.op},
          {"reason", w.reason}, {"gathered_bytes", w.gathered_bytes},
          {"cause", w.cause},   {"remedy", w.remedy}};
}

Json recomputed_json(const ShardSummary::Estimate::Recomputed& r) {
  return {{"op", r.op}, {"count", r.count}, {"seconds", r.seconds}};
}

Json compared_json(const ShardSummary::ComparedPlan& p) {
  return {{"name", p.name},
          {"mesh", p.mesh},
          {"flags", p.flags},
          {"seconds", p.seconds},
          {"peak_bytes", p.peak_bytes},
          {"share_of_peak", p.share_of_peak},
          {"fits", p.fits}};
}

Json estimate_json(const ShardSummary::Estimate& e) {
  return {{"signature", e.signature},
          {"seconds", e.seconds},
          {"seconds_between_calls", e.seconds_between_calls},
          {"compute_seconds", e.compute_seconds},
          {"exchange_seconds", e.exchange_seconds},
          {"peak_bytes", e.peak_bytes},
          {"idle_seconds", e.idle_seconds},
          {"recomputed_seconds", e.recomputed_seconds},
          {"share_of_peak", e.share_of_peak},
          {"stages", stages_json(e)},
          {"recomputed", array_of(e.recomputed, recomputed_json)}};
}

}  // namespace

Json stages_json(const ShardSummary::Estimate& estimate) {
  return array_of(estimate.stages, [](const ShardSummary::Estimate::Stage& stage) -> Json {
    return {{"busy_seconds", stage.busy_seconds}, {"peak_bytes", stage.peak_bytes}};
  });
}

Json barrier_json(const ShardSummary::Barrier& barrier) {
  return {{"signature", barrier.signature},
          {"node", barrier.node},
          {"op", barrier.op},
          {"kept_bytes", barrier.kept_bytes},
          {"repeated_share", barrier.repeated_share}};
}

Json step_json(const ShardSummary& summary) {
  const auto stage_json = [](const ShardSummary::Stage& stage) -> Json {
    return {{"devices", stage.devices}};
  };
  return {{"micro_batches", summary.micro_batches},
          {"recomputes", summary.recomputes},
          {"pipeline", summary.pipeline.empty() ? Json() : Json(summary.pipeline)},
          {"interleaving", summary.interleaving},
          {"stages", array_of(summary.stages, stage_json)},
          {"compared", array_of(summary.compared, compared_json)}};
}

std::string ShardSummary::to_json() const {
  const auto device_json = [&](const Device& device) {
    Json json = {{"name", device.name}, {"variable_bytes", device.variable_bytes}};
    if (!estimates.empty()) json["peak_bytes"] = device.peak_bytes;
    return json;
  };
  Json summary = {
      {"output", output},
      {"mesh", mesh},
      {"signatures", signatures},
      {"devices", array_of(devices, device_json)},
      {"variable_bytes", variable_bytes},
      {"variables", array_of(variables, variable_json)},
      {"exchanges", array_of(exchanges, collectives_json)},
      {"whole_ops", array_of(whole_ops, replicated_op_json)},
      {"unsplit", unsplit},
      {"notes", notes},
      {"reports", reports},
      {"chosen", chosen},
      {"saved_layouts", saved_layouts},
      {"loading_code", loading_code},
      {"sparable_bytes", sparable_bytes},
      {"barriers", array_of(barriers, barrier_json)},
  };
  summary.update(step_json(*this));
  if (!estimates.empty()) {
    summary["hardware"] = hardware;
    summary["estimates"] = array_of(estimates, estimate_json);
  }
  return json_text(summary, 2);
}

}  // namespace graphshard
