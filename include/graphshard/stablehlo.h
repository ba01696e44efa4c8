// What a runner of `--emit stablehlo` needs of the compiler. docs/xla.md has the JSON's keys.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace graphshard {

// The module of one signature for inputs of these shapes, from the folder's program. The JSON has
// its `text` and what the manifest says of a module, or else a `failure`: the error that TensorFlow
// would raise for such inputs. Raises Error.
std::string specialize(const std::string& program, int entry,
                       const std::vector<std::vector<int64_t>>& input_shapes);

// Where each tensor, or slice of one, lies in a checkpoint's data files, as JSON. `path` is as for
// --checkpoint.
std::string describe_checkpoint(const std::string& path);
// The opposite: the bytes of the index.
std::string encode_checkpoint_index(const std::string& described);
// As an index states it for these bytes.
uint32_t checkpoint_checksum(std::string_view bytes);

}  // namespace graphshard
