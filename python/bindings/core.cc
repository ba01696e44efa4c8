// graphshard._core: the structs and functions of include/graphshard, field for field.
// python/graphshard/_core.pyi repeats them for type checkers.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "graphshard/cluster.h"
#include "graphshard/error.h"
#include "graphshard/inspect.h"
#include "graphshard/lower.h"
#include "graphshard/opt.h"
#include "graphshard/shard.h"
#include "graphshard/stablehlo.h"

namespace graphshard {
namespace {

namespace nb = nanobind;

// Names in a model need not be UTF-8.
nb::object python_text(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

void set_python_error(const char* type, const Error& error) {
  const nb::object errors = nb::module_::import_("graphshard.errors");
  PyErr_SetObject(nb::object(errors.attr(type)).ptr(), python_text(error.what()).ptr());
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const UsageError& error) {
    set_python_error("UsageError", error);
  } catch (const Error& error) {
    set_python_error("ModelError", error);
  }
}

// Runs without the GIL. Python gets its turn in `before_step`, also during a long copy, and so
// Ctrl-C ends the run there.
template <auto kPipeline, typename Options>
auto run_pipeline(const ModelSource& source, const ModelDestination& destination, Options options,
                  nb::handle before_step) {
  // A handle owns nothing, so any thread may drop a copy of this function.
  options.instrumentation.before_step = [before_step](std::string_view step) {
    const nb::gil_scoped_acquire python;
    before_step(python_text(step));
  };
  options.instrumentation.while_copying = [before_step](uint64_t done, uint64_t total) {
    const nb::gil_scoped_acquire python;
    before_step(python_text("copy " + std::to_string(done >> 20U) + " of " +
                            std::to_string(total >> 20U) + " MiB"));
  };
  const nb::gil_scoped_release released;
  return kPipeline(source, destination, options);
}

template <typename Summary>
nb::class_<Summary> bind_summary(nb::module_& module, const char* name) {
  nb::class_<Summary> bound(module, name);
  bound.def("to_json", [](const Summary& summary) { return python_text(summary.to_json()); });
  if constexpr (requires(Summary summary) { summary.to_text(); })
    bound.def("to_text", [](const Summary& summary) { return python_text(summary.to_text()); });
  return bound;
}

void bind_shared_options(nb::module_& module) {
  nb::class_<ModelSource>(module, "ModelSource")
      .def(nb::init<>())
      .def_rw("path", &ModelSource::path)
      .def_rw("checkpoint", &ModelSource::checkpoint)
      .def_rw("tags", &ModelSource::tags);
  nb::class_<ModelDestination>(module, "ModelDestination")
      .def(nb::init<>())
      .def_rw("path", &ModelDestination::path)
      .def_rw("force", &ModelDestination::force)
      .def_rw("link", &ModelDestination::link)
      .def_rw("follow_links", &ModelDestination::follow_links);
  nb::class_<Instrumentation>(module, "Instrumentation")
      .def(nb::init<>())
      .def_rw("time_passes", &Instrumentation::time_passes)
      .def_rw("dump_dir", &Instrumentation::dump_dir)
      .def_rw("verify_each", &Instrumentation::verify_each);
}

void bind_shard(nb::module_& module) {
  nb::class_<EntryOptions>(module, "EntryOptions")
      .def(nb::init<>())
      .def_rw("signatures", &EntryOptions::signatures)
      .def_rw("feeds", &EntryOptions::feeds)
      .def_rw("fetches", &EntryOptions::fetches)
      .def_rw("targets", &EntryOptions::targets)
      .def_rw("function", &EntryOptions::function)
      .def_rw("input_shapes", &EntryOptions::input_shapes)
      .def_rw("batch", &EntryOptions::batch)
      .def_rw("sizes", &EntryOptions::sizes);
  nb::class_<ShardOptions>(module, "ShardOptions")
      .def(nb::init<>())
      .def_rw("mesh", &ShardOptions::mesh)
      .def_rw("devices", &ShardOptions::devices)
      .def_rw("cluster_file", &ShardOptions::cluster_file)
      .def_rw("collectives", &ShardOptions::collectives)
      .def_rw("xla", &ShardOptions::xla)
      .def_rw("admin_signatures", &ShardOptions::admin_signatures)
      .def_rw("layouts_file", &ShardOptions::layouts_file)
      .def_rw("layouts", &ShardOptions::layouts)
      .def_rw("shard_update", &ShardOptions::shard_update)
      .def_rw("shard_weights", &ShardOptions::shard_weights)
      .def_rw("micro_batches", &ShardOptions::micro_batches, nb::arg().none())
      .def_rw("recompute", &ShardOptions::recompute)
      .def_rw("pipeline", &ShardOptions::pipeline)
      .def_rw("auto_plan", &ShardOptions::auto_plan)
      .def_rw("emit", &ShardOptions::emit)
      .def_rw("goal", &ShardOptions::goal)
      .def_rw("weight_names", &ShardOptions::weight_names)
      .def_rw("memory", &ShardOptions::memory)
      .def_rw("save_layouts", &ShardOptions::save_layouts)
      .def_rw("hardware", &ShardOptions::hardware)
      .def_rw("reports", &ShardOptions::reports)
      .def_rw("keep_report", &ShardOptions::keep_report)
      .def_rw("dry_run", &ShardOptions::dry_run)
      .def_rw("prints", &ShardOptions::prints)
      .def_rw("entries", &ShardOptions::entries)
      .def_rw("instrumentation", &ShardOptions::instrumentation);
  bind_summary<ShardSummary>(module, "ShardSummary")
      .def("to_html", [](const ShardSummary& summary) { return python_text(summary.report_html); });
  module.def("shard", run_pipeline<shard, ShardOptions>);
}

void bind_lower(nb::module_& module) {
  nb::class_<LowerOptions>(module, "LowerOptions")
      .def(nb::init<>())
      .def_rw("devices", &LowerOptions::devices)
      .def_rw("emit", &LowerOptions::emit)
      .def_rw("batch", &LowerOptions::batch)
      .def_rw("no_dropout", &LowerOptions::no_dropout)
      .def_rw("float32", &LowerOptions::float32)
      .def_rw("shard_update", &LowerOptions::shard_update)
      .def_rw("feeds", &LowerOptions::feeds)
      .def_rw("fetches", &LowerOptions::fetches)
      .def_rw("targets", &LowerOptions::targets)
      .def_rw("instrumentation", &LowerOptions::instrumentation);
  bind_summary<LowerSummary>(module, "LowerSummary");
  module.def("lower", run_pipeline<lower, LowerOptions>);
}

void bind_opt(nb::module_& module) {
  nb::class_<OptOptions>(module, "OptOptions")
      .def(nb::init<>())
      .def_rw("passes", &OptOptions::passes)
      .def_rw("devices", &OptOptions::devices)
      .def_rw("soft_placement", &OptOptions::soft_placement)
      .def_rw("feeds", &OptOptions::feeds)
      .def_rw("fetches", &OptOptions::fetches)
      .def_rw("targets", &OptOptions::targets)
      .def_rw("function", &OptOptions::function)
      .def_rw("instrumentation", &OptOptions::instrumentation);
  bind_summary<OptSummary>(module, "OptSummary");
  module.def("opt", run_pipeline<opt, OptOptions>);
}

void bind_cluster(nb::module_& module) {
  nb::class_<ClusterTask>(module, "ClusterTask")
      .def("name", &ClusterTask::name)
      .def("address", &ClusterTask::address);
  nb::class_<ClusterSpec>(module, "ClusterSpec").def("mesh_tasks", &ClusterSpec::mesh_tasks);
  module.def("read_cluster", read_cluster, nb::call_guard<nb::gil_scoped_release>());
}

void bind_stablehlo(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  module.def("specialize", specialize, Released());
  module.def("describe_checkpoint", describe_checkpoint, Released());
  module.def("encode_checkpoint_index", [](const std::string& described) {
    const std::string index = encode_checkpoint_index(described);
    return nb::bytes(index.data(), index.size());
  });
  module.def("checkpoint_checksum", [](const Bytes& bytes) {
    const nb::gil_scoped_release released;
    return checkpoint_checksum({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  });
}

void bind_core(nb::module_& module) {
  // A traceback that outlives the interpreter may hold options; that is no leak to warn of.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  module.attr("__version__") = GRAPHSHARD_VERSION;
  bind_shared_options(module);
  bind_shard(module);
  bind_lower(module);
  bind_opt(module);
  bind_cluster(module);
  bind_stablehlo(module);
  bind_summary<Inspection>(module, "Inspection");
  module.def("inspect", inspect, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace
}  // namespace graphshard

NB_MODULE(_core, module) { graphshard::bind_core(module); }
