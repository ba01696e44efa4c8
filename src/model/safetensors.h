// A safetensors file is the length of a header, the header in JSON, and its tensors' bytes. A large
// model has several, and an index that says which holds each tensor.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "ir/types.h"

namespace graphshard {

struct StoredWeight {
  std::filesystem::path file;
  std::string type_name;
  DataType type;  // kInvalid for one that TensorFlow lacks.
  std::vector<int64_t> sizes;
  uint64_t offset;
};

using StoredWeights = std::map<std::string, StoredWeight>;

// Whether `path` names such a file or an index, or a folder with one and no TensorFlow checkpoint.
bool is_safetensors(const std::filesystem::path& path);

// Reads only the headers. Refuses files that are damaged or cut short.
StoredWeights read_safetensors(const std::filesystem::path& path);

// Hands over the elements in pieces of a few MiB. Floats may be asked for as another type of float.
void stream_weight(const StoredWeight& weight, DataType type, bool is_transposed,
                   const std::function<void(std::string_view)>& take);

}  // namespace graphshard
