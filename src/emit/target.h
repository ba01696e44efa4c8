#pragma once

#include <string>
#include <vector>

#include "sharding/mesh.h"

namespace graphshard {

// The devices that a local program is emitted for.
struct Target {
  // `text` is "cpu", "gpu" or a comma-separated list of names, one for each place in the mesh.
  static Target parse(Mesh mesh, std::string_view text);

  Mesh mesh;
  std::vector<std::string> devices;
  // Where inputs arrive, and where the nodes that run once do: the first device's CPU.
  std::string host;
  bool has_gpus = false;

  int num_devices() const { return mesh.num_devices(); }
};

}  // namespace graphshard
