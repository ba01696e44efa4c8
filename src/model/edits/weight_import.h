// Weights from safetensors become the model's checkpoint, a few MiB at a time.
#pragma once

#include <optional>

#include "model/checkpoint_index.h"
#include "model/packed_files.h"
#include "model/safetensors.h"
#include "support/staged_output.h"

namespace graphshard {

// Where `graphshard.shapes_only` leaves the values that a SavedModel's checkpoint lacks, by the
// variables' names.
inline constexpr std::string_view kValuesApart = "variables/values.safetensors.index.json";

class WeightImport {
 public:
  // Finds a source for each tensor that the model restores, or raises an Error that lists all that
  // do not match. Without `weights` or values that lie apart, it does nothing.
  WeightImport(Model& model, const std::filesystem::path& weights,
               std::span<const std::string> rules);

  const std::vector<std::string>& notes() const { return notes_; }
  // The checkpoint lies beside the destination for as long as this object lives.
  void write(const ModelDestination& destination, const CopyProgress& progress);

 private:
  struct Source {
    DataType type;
    StaticShape shape;
    // One of these two.
    const StoredWeight* weight = nullptr;
    const CheckpointTensor* own = nullptr;
    bool is_transposed = false;
  };
  class Matcher;

  Model& model_;
  std::filesystem::path path_;
  StoredWeights weights_;
  StoredWeights values_apart_;
  std::optional<CheckpointIndex> own_;
  std::map<std::string, Source> sources_;  // By checkpoint key.
  std::vector<std::string> notes_;
  std::optional<StagedOutput> staged_;
};

}  // namespace graphshard
