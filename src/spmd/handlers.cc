#include "spmd/handlers.h"

#include "support/error.h"
#include "support/text.h"

namespace graphshard {

Handler find_handler(std::string_view name) {
  static const auto kHandlers = [] {
    HandlerTable all = {{"restore", restore_checkpoint},
                        {"save", save_checkpoint},
                        {"random", draw_shard},
                        {"sample", sample_rows},
                        {"window", slide_window}};
    for (const auto table :
         {compiled_handlers, indexing_handlers, normalization_handlers, batch_norm_handlers,
          recurrent_handlers, reduction_handlers, shape_handlers, slicing_handlers})
      all.merge(table());
    return all;
  }();
  const Handler found = value_or(kHandlers, name);
  if (found == nullptr) fail("internal error: there is no handler named '{}'", name);
  return found;
}

void print_shards(LocalRegion& region, Value marked) {
  const Partitioning& all = region.partitioning();
  LocalBuilder& b = region.builder();
  const Layout layout = region.layout_of(marked).without_partial();
  std::vector<std::string> labels;
  for (int device = 0; device < all.mesh.num_devices(); ++device) {
    std::vector<std::string> place;
    for (int axis = 0; axis < std::ssize(all.target.mesh.axes()); ++axis) {
      if (axis == all.options.step.stage_axis) continue;
      place.push_back(
          fmt::format("{}={}", all.mesh.axes()[axis].name, all.mesh.coordinate(device, axis)));
    }
    labels.push_back(
        fmt::format("{} on {} ({}), layout {}:", printable(marked.node->attr(kPrintAttr).string()),
                    all.options.step.has_stages() ? "its stage" : all.target.devices[device],
                    join(place, ","), layout.to_string(all.mesh)));
  }
  const Value device = b.scalar(b.shard_index(all.mesh.splitting_axes()));
  const Value label = b.op("GatherV2", {b.strings(labels), device, b.integer(0)});
  const Value shard = region.get(marked, all.sharded.pool->intern(layout));
  const Value text = b.op("StringFormat", {b.op("Shape", {shard}), shard},
                          {{"template", attr::string("shape %s\n%s")}});
  std::vector<Value> words = {label, text};
  if (const AxisList time = all.mesh.time_axis(); (layout.split_axes() & time.mask()) != 0)
    words.insert(words.begin() + 1,
                 {b.string("micro-batch"), b.op("AsString", {b.scalar(b.shard_index(time))})});
  const Value line = b.op("StringJoin", words, {{"separator", attr::string(" ")}});
  region.local().add_control_result(b.node("PrintV2", {line}));
}

}  // namespace graphshard
