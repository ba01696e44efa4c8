#pragma once

#include <string>
#include <vector>

#include "model/destination.h"
#include "model/packed_files.h"

namespace graphshard {

// A SavedModel gets copies of the model's checkpoint and assets. Returns notes for the user.
std::vector<std::string> write_model(const Model& model, const ModelDestination& destination,
                                     const CopyProgress& progress = {});

// The same with other files, by their names in the folder, in place of saved_model.pb.
std::vector<std::string> write_model_folder(const Model& model,
                                            const std::map<std::string, std::string>& files,
                                            const ModelDestination& destination,
                                            const CopyProgress& progress);

}  // namespace graphshard
