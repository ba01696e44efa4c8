#include "model/edits/weight_import.h"

#include <absl/strings/ascii.h>

#include <cstring>
#include <fstream>
#include <numeric>
#include <set>

#include "model/checkpoint_writer.h"
#include "model/destination.h"
#include "model/edits/default_saver.h"
#include "model/edits/restored_tensors.h"
#include "model/edits/variable_sources.h"
#include "model/edits/weight_names.h"
#include "model/sorted_table.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace graphshard {
namespace fs = std::filesystem;
namespace {

// Whether one shape only joins neighbouring dimensions of the other, as [heads * width] does. A
// matrix that lacks a transposition does not pass for that.
bool regroups(std::vector<int64_t> a, std::vector<int64_t> b) {
  const auto bounds = [](std::vector<int64_t>& sizes) {
    sizes.insert(sizes.begin(), 1);
    std::vector<long double> products(sizes.begin(), sizes.end());
    std::partial_sum(products.begin(), products.end(), products.begin(), std::multiplies());
    return std::set(products.begin(), products.end());
  };
  const auto first = bounds(a);
  const auto second = bounds(b);
  return *first.rbegin() == *second.rbegin() && first.contains(0) == second.contains(0) &&
         (std::ranges::includes(first, second) || std::ranges::includes(second, first));
}

// What no file of weights holds: counters, seeds, and what optimizers and metrics keep.
bool is_no_weight(const RestoredTensor& tensor) {
  if (tensor.variable == nullptr || !is_floating(tensor.type)) return true;
  const std::string key = absl::AsciiStrToLower(tensor.key);
  const auto has = [&](std::string_view word) { return key.find(word) != std::string::npos; };
  const bool is_scalar = declared_shape(*tensor.variable) == StaticShape::of({});
  if (is_scalar && (has("total") || has("count"))) return true;
  return has("optimizer") || has("metrics/") || has("_tracker/") || has("learning_rate");
}

std::string listed(const std::vector<std::string>& names) {
  constexpr size_t kShown = 3;
  const std::string first = join(std::span(names).first(std::min(names.size(), kShown)), "', '");
  return fmt::format(
      "'{}'{}", first,
      names.size() > kShown ? fmt::format(" and {} more", names.size() - kShown) : "");
}

void provide_saver(Model& model) {
  if (!model.saver) model.saver = find_saver_nodes(model.module->graph());
  if (model.saver) return;
  const auto is_variable = [](const Node* node) { return is_variable_node(*node); };
  const std::vector<Node*> variables = filtered(model.module->graph().nodes(), is_variable);
  if (variables.empty()) fail("the model has no variables to give weights to");
  CheckpointPlaces places(model);
  add_saver(model, variables, places);
}

}  // namespace

class WeightImport::Matcher {
 public:
  Matcher(WeightImport& import, std::span<const std::string> rules)
      : import_(import), names_(import.weights_, rules) {}

  void run() {
    for (const RestoredTensor& tensor :
         restored_tensors(*import_.model_.module, *import_.model_.saver))
      match(tensor);
    for (const std::string& rule : names_.unused_rules())
      differences_.push_back(fmt::format("the name '{}' matches no variable", rule));
    std::vector<std::string> others;
    for (const auto& [name, weight] : import_.weights_) {
      if (!taken_.contains(&weight)) others.push_back(name);
    }
    if (!differences_.empty()) refuse(others);
    if (!others.empty())
      import_.notes_.push_back(fmt::format("no variable takes {} of the weights", listed(others)));
    if (!kept_.empty())
      import_.notes_.push_back(
          fmt::format("the weights do not set {}; the model's own values stay", listed(kept_)));
  }

 private:
  void match(const RestoredTensor& tensor) {
    constexpr std::string_view kEnding = "/.ATTRIBUTES/VARIABLE_VALUE";
    if (!tensor.slice.empty()) {
      return differences_.push_back(
          fmt::format("'{}' is a partitioned variable, which takes only a checkpoint", tensor.key));
    }
    if (tensor.variable == nullptr) return keep(tensor, tensor.key);
    const std::string_view shared = tensor.variable->attr("shared_name").string();
    const std::vector<std::string> names = {
        std::string(shared.empty() ? tensor.variable->name() : shared),
        std::string(tensor.variable->name()), tensor.key.substr(0, tensor.key.find(kEnding))};
    const std::optional<WeightNames::Match> found = names_.find(names);
    if (found && found->weight != nullptr) return take(tensor, names[0], *found);
    if (import_.path_.empty() || is_no_weight(tensor) || (found && found->name.empty())) {
      if (!import_.path_.empty()) kept_.push_back(names[0]);
      return keep(tensor, names[0]);
    }
    differences_.push_back(fmt::format("it has no tensor {}for '{}' {}",
                                       found ? "'" + found->name + "' " : "", names[0],
                                       declared_shape(*tensor.variable).to_string()));
  }

  void take(const RestoredTensor& tensor, const std::string& name,
            const WeightNames::Match& found) {
    const StoredWeight& weight = *found.weight;
    taken_.insert(&weight);
    std::vector<int64_t> sizes = weight.sizes;
    if (found.is_transposed) std::ranges::reverse(sizes);
    StaticShape shape = declared_shape(*tensor.variable);
    if (!shape.is_fully_known()) shape = StaticShape::of(sizes);
    const bool is_transposed = found.is_transposed && sizes.size() == 2;
    const auto differ = [&](const std::string& there, const std::string& here) {
      differences_.push_back(fmt::format("'{}{}' is {}, and '{}' is {}", found.name,
                                         found.is_transposed ? ".T" : "", there, name, here));
    };
    if (found.is_transposed && sizes.size() > 2) {
      differences_.push_back(fmt::format("'{}' is no matrix, and so has no .T", found.name));
    } else if (!regroups(sizes, *shape.dims)) {
      differ(StaticShape::of(sizes).to_string(), shape.to_string());
    } else if (weight.type != tensor.type &&
               !(is_floating(weight.type) && is_floating(tensor.type))) {
      differ(weight.type_name, type_name(tensor.type));
    }
    import_.sources_[tensor.key] = {tensor.type, shape, &weight, nullptr, is_transposed};
  }

  void keep(const RestoredTensor& tensor, const std::string& name) {
    const CheckpointTensor* own = import_.own_ ? import_.own_->find(tensor.key) : nullptr;
    if (const auto apart = import_.values_apart_.find(name); apart != import_.values_apart_.end()) {
      import_.sources_[tensor.key] = {apart->second.type, StaticShape::of(apart->second.sizes),
                                      &apart->second};
    } else if (own != nullptr && own->slices.empty() && own->ranges.size() == 1) {
      import_.sources_[tensor.key] = {own->type, own->shape, nullptr, own};
    } else {
      differences_.push_back(fmt::format("neither it nor the model has a value for '{}'", name));
    }
  }

  [[noreturn]] void refuse(const std::vector<std::string>& others) {
    constexpr size_t kShown = 20;
    if (const size_t count = differences_.size(); count > kShown) {
      differences_.resize(kShown);
      differences_.push_back(fmt::format("and {} more", count - kShown));
    }
    for (const std::string& name : std::span(others).first(std::min(others.size(), kShown))) {
      differences_.push_back(
          fmt::format("no variable takes '{}' {}", name,
                      StaticShape::of(import_.weights_.at(name).sizes).to_string()));
    }
    throw_error(
        fmt::format(
            "the safetensors {} do not fit the model's names or shapes (--weight-name maps them):",
            import_.path_.string()),
        differences_);
  }

  WeightImport& import_;
  WeightNames names_;
  std::set<const StoredWeight*> taken_;
  std::vector<std::string> differences_;
  std::vector<std::string> kept_;
};

WeightImport::WeightImport(Model& model, const fs::path& weights,
                           std::span<const std::string> rules)
    : model_(model), path_(weights) {
  const fs::path apart = model.folder / kValuesApart;
  const bool has_own = model.checkpoint == model.folder / "variables/variables";
  if (has_own && fs::exists(apart)) values_apart_ = read_safetensors(apart);
  if (weights.empty() && values_apart_.empty()) return;
  if (!weights.empty()) weights_ = read_safetensors(weights);
  if (!model.checkpoint.empty() && !is_v1_checkpoint(model.checkpoint))
    own_.emplace(model.checkpoint);
  provide_saver(model);
  Matcher(*this, rules).run();
  model.checkpoint.clear();
}

void WeightImport::write(const ModelDestination& destination, const CopyProgress& progress) {
  if (sources_.empty()) return;
  if (format_of(destination) != ModelFormat::kSavedModel)
    fail_usage("weights from safetensors need a SavedModel as the output, as {} holds none",
               destination.path);
  uint64_t total = 0;
  for (const auto& [key, source] : sources_) {
    total += source.own != nullptr ? source.own->ranges[0].size
                                   : source.shape.num_elements() * byte_size(source.type);
    if (source.weight != nullptr && is_within(source.weight->file, destination.path))
      fail_usage("the output {} would be written over the weights", destination.path);
  }
  const std::string prefix = staged_.emplace(destination.path).path().string();
  std::ofstream data(prefix + std::string(kSoleDataEnding), std::ios::binary);
  TableRows rows = {{"", encode_bundle_header()}};
  uint64_t done = 0;
  for (const auto& [key, source] : sources_) {
    const uint64_t first = done;
    Checksum checksum;
    const auto append = [&](std::string_view bytes) {
      if (!(data << bytes))
        fail("cannot write beside {}: {}", destination.path, std::strerror(errno));
      checksum.add(bytes);
      done += bytes.size();
      if (progress) progress(done, total);
    };
    if (source.weight != nullptr) {
      stream_weight(*source.weight, source.type, source.is_transposed, append);
    } else {
      own_->stream(source.own->ranges[0], append);
    }
    rows[key] = encode_bundle_entry(
        source.type, source.shape, first, done - first,
        source.own != nullptr ? source.own->ranges[0].checksum : checksum.masked());
  }
  data.close();
  if (!data) fail("cannot write beside {}: {}", destination.path, std::strerror(errno));
  write_file(prefix + std::string(kIndexEnding), encode_sorted_table(rows));
  model_.checkpoint = prefix;
  model_.given_checkpoint_folder.clear();
  model_.is_checkpoint_temporary = true;
}

}  // namespace graphshard
