#include "sharding/import/user_step.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr int kMostInterleaving = 64;

int count_in(std::string_view text, std::string_view what, int most) {
  const int64_t count = parse_integer(text).value_or(0);
  if (count < 1 || count > most)
    fail_usage("{} takes a number from 1 to {}, not '{}'", what, most, text);
  return static_cast<int>(count);
}

int axis_named(std::string_view name, std::string_view what, const Mesh& mesh) {
  const int axis = mesh.find_axis(trim(name));
  if (axis < 0) {
    fail_usage("{} names the axis '{}', which the mesh {} does not have", what, name,
               mesh.to_string());
  }
  return axis;
}

std::string_view after_pattern(std::string_view rule) {
  const size_t equals = rule.rfind('=');
  return equals == std::string_view::npos ? "" : rule.substr(equals + 1);
}

}  // namespace

UserStep::UserStep(const ShardOptions& options, const LayoutsFile& file, const Mesh& mesh) {
  read_micro_batches(options, file);
  read_recomputation(options, file);
  read_pipeline(options, file, mesh);
  for (const std::string& rule : options.layouts) note_axes(rule, after_pattern(rule), mesh);
  for (const auto* lines : {&file.rules, &file.ops}) {
    for (const LayoutsFile::Line& line : *lines)
      file.read(line, [&](std::string_view rule) { note_axes(rule, after_pattern(rule), mesh); });
  }
  for (const LayoutsFile::Line* line : {&file.sharding_axes, &file.sequence_axes})
    file.read(*line, [&](std::string_view axes) { note_axes(axes, axes, mesh); });
}

void UserStep::read_micro_batches(const ShardOptions& options, const LayoutsFile& file) {
  constexpr int kMost = StepPlan::kMostMicroBatches;
  file.read(file.micro_batches, [&](std::string_view text) {
    step_.micro_batches = count_in(text, "micro-batches", kMost);
  });
  if (options.micro_batches) {
    step_.micro_batches =
        count_in(std::to_string(*options.micro_batches), "--micro-batches", kMost);
  }
  gives_micro_batches_ = options.micro_batches || file.micro_batches;
}

void UserStep::read_recomputation(const ShardOptions& options, const LayoutsFile& file) {
  file.read(file.recomputation, [&](std::string_view text) {
    double share = 0;
    if (!text.empty() && !(absl::SimpleAtod(std::string(text), &share) && share >= 0 && share <= 1))
      fail_usage("recompute takes the share of activations to keep, from 0 to 1, not '{}'", text);
    step_.kept_share = share;
  });
  if (!options.recompute && !(file.recomputation && file.recomputation->text.empty())) return;
  step_.kept_share = 0;
  fits_recomputation_ = !options.memory.empty();
}

void UserStep::read_pipeline(const ShardOptions& options, const LayoutsFile& file,
                             const Mesh& mesh) {
  if (options.pipeline.empty()) {
    file.read(file.pipeline,
              [&](std::string_view text) { pipeline_axis_ = axis_named(text, "pipeline", mesh); });
  } else {
    pipeline_axis_ = axis_named(options.pipeline, "--pipeline", mesh);
  }
  if (gives_pipeline() && mesh.axes()[pipeline_axis_].size > 1) step_.stage_axis = pipeline_axis_;
  file.read(file.interleaving, [&](std::string_view text) {
    if (!gives_pipeline()) fail_usage("interleave needs stages: give --pipeline AXIS");
    const int count = count_in(text, "interleave", kMostInterleaving);
    if (step_.has_stages()) step_.interleaving = count;
  });
  for (const LayoutsFile::Line& line : file.stages)
    file.read(line, [&](std::string_view text) { read_pin(text, mesh); });
  // Pins are for one way of cutting the layers.
  gives_interleaving_ = file.interleaving || !pins_.empty();
}

void UserStep::read_pin(std::string_view text, const Mesh& mesh) {
  const std::string_view pattern = trim(text.substr(0, text.rfind('=')));
  const std::optional<int64_t> stage = parse_integer(trim(after_pattern(text)));
  if (!stage || pattern.empty())
    fail_usage("'stage {}' cannot be read: write it as stage PATTERN = NUMBER", text);
  if (!gives_pipeline()) fail_usage("'stage {}' needs stages: give --pipeline AXIS", text);
  const Mesh::Axis& axis = mesh.axes()[pipeline_axis_];
  if (*stage < 0 || *stage >= axis.size) {
    fail_usage("there is no stage {} for '{}': the axis '{}' has the stages 0 to {}", *stage,
               pattern, axis.name, axis.size - 1);
  }
  pins_.push_back({NamePattern(pattern), static_cast<int>(*stage)});
}

// Layouts are read for the devices of one stage, where the pipeline's axis would pass for one that
// splits nothing.
void UserStep::note_axes(std::string_view line, std::string_view specs, const Mesh& mesh) {
  const std::string names =
      absl::StrReplaceAll(std::string(specs), {{"+", ","}, {";", ","}, {"->", ","}});
  for (const std::string_view name : split(names, ',')) {
    const int axis = mesh.find_axis(trim(name));
    if (axis < 0) continue;
    if (axis == pipeline_axis_) {
      fail_usage(
          "the layout '{}' names the axis '{}', which holds the pipeline's stages and splits "
          "no tensor",
          line, trim(name));
    }
    named_axes_ |= 1U << axis;
  }
}

StepPlan UserStep::resolve(const Program& program) const {
  StepPlan step = step_;
  for (const Pin& pin : pins_) {
    step.variable_stages.resize(program.variables.size(), StepPlan::kOpen);
    bool has_matched = false;
    for (size_t v = 0; v < program.variables.size(); ++v) {
      if (!pin.pattern.matches_any(program.variables[v].names)) continue;
      step.variable_stages[v] = pin.stage;
      has_matched = true;
    }
    if (has_matched) continue;
    const auto names =
        mapped(program.variables, [](const auto& v) { return std::string_view(v.name); });
    fail("the pattern '{}' of stage {} matches no variable{}", pin.pattern.text(), pin.stage,
         suggestion(pin.pattern.text(), names));
  }
  if (!step.has_stages()) step.variable_stages.clear();
  return step;
}

}  // namespace graphshard
