#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/module.h"

namespace graphshard {

// One input or output of a signature: a TensorInfo.
struct Endpoint {
  std::string key;
  // "node:0", or an op's bare name. A sparse or composite tensor has one for each component.
  std::vector<std::string> tensors;
  DataType type = DataType::kInvalid;
  StaticShape shape = {};
  // The message that it was read from; it is written back with the names in `tensors`.
  std::string_view source_bytes = {};
};

struct Signature {
  std::string key;
  std::vector<Endpoint> inputs = {};   // Sorted by key.
  std::vector<Endpoint> outputs = {};  // Sorted by key.
  std::string other_fields = {};       // Encoded: the method's name, defaults.
};

struct Saver {
  std::string filename_tensor;
  std::string save_tensor;
  std::string restore_op;
  bool is_v2 = true;              // Whether it writes the V2 checkpoint format.
  std::string other_fields = {};  // Encoded.
};

// A file under `assets/`, whose path the loader feeds to `tensor` when it restores or initialises.
struct Asset {
  std::string tensor;
  std::string filename;
  // In pieces, for a new one, which the input's folder does not have.
  std::vector<std::string_view> contents = {};
};

struct Collection {
  std::string key;
  std::string definition;  // A CollectionDef.

  static Collection of_nodes(std::string key, const std::vector<std::string>& names);
  // The items of a node list or a bytes list.
  std::vector<std::string_view> items() const;
};

// A VariableDef of the collections: the names of a variable's tensors.
struct VariableNames {
  std::string_view handle;
  std::string_view initializer;
  std::string_view snapshot;
  std::string_view initial_value;

  static VariableNames decode(std::string_view variable_def);
};

template <typename Item>
void sort_by_key(std::vector<Item>& items) {
  std::ranges::sort(items, {}, &Item::key);
}

enum class ModelFormat : uint8_t { kGraphDef, kMetaGraph, kSavedModel, kGraphText };

// A module, and what a MetaGraphDef and a SavedModel say about it.
struct Model {
  std::unique_ptr<Module> module;
  ModelFormat format = ModelFormat::kGraphDef;

  std::vector<std::string> tags;
  std::vector<Signature> signatures;  // Sorted by key; `__saved_model_init_op` is among them.
  std::optional<Saver> saver;
  std::vector<Collection> collections;  // Sorted by key.
  std::vector<Asset> assets;            // From `asset_file_def`.
  std::string_view object_graph;        // A SavedObjectGraph; empty in a TF1-style model.
  std::string other_meta_info_fields;   // Encoded: the op list, TensorFlow's version.
  std::string other_meta_graph_fields;  // Encoded.
  // A SavedModel's meta graphs that were not chosen, encoded.
  std::vector<std::string_view> other_meta_graphs;

  std::filesystem::path file;        // The file that the graph was read from.
  std::filesystem::path folder;      // A SavedModel's, with its assets; else empty.
  std::filesystem::path checkpoint;  // A prefix; empty if there is no checkpoint.
  // The folders that the user named, in which those were then found. Each is empty if the user
  // named the file or the prefix itself.
  std::filesystem::path given_folder;
  std::filesystem::path given_checkpoint_folder;
  bool is_checkpoint_temporary = false;  // The output may take its files.
  // The init op gives the variables their values if no checkpoint has. A loader would try to
  // restore, so without a checkpoint the saver is stored in `kSaverCollection`.
  bool initializes_itself = false;

  const Signature* find_signature(std::string_view key) const;
  // In its sorted place. No other may have its key.
  void add_signature(Signature signature);
  void remove_signature(std::string_view key);
  const Collection* find_collection(std::string_view key) const;
  // Those of one collection.
  std::vector<VariableNames> variables_in(std::string_view key) const;
  // The global variables, then the local ones.
  std::vector<VariableNames> listed_variables() const;
  // The op that a loader runs after restoring; empty if there is none.
  std::string init_op() const;
  // `assets`, or those of the older `saved_model_assets` collection.
  std::vector<Asset> all_assets() const;
};

inline constexpr std::string_view kInitSignature = "__saved_model_init_op";
inline constexpr std::string_view kTrainSignature = "__saved_model_train_op";
inline constexpr std::string_view kSaverCollection = "graphshard_saver";
inline constexpr std::string_view kTrainOpCollection = "saved_model_train_op";

}  // namespace graphshard
