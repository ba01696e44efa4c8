#include "model/meta_graph.h"

#include "ir/graph_def.h"
#include "support/error.h"
#include "support/text.h"
#include "support/wire.h"

namespace graphshard {
namespace {

enum MetaGraphField : uint32_t {
  kMetaInfo = 1,
  kGraph = 2,
  kSaver = 3,
  kCollections = 4,
  kSignatures = 5,
  kAssets = 6,
  kObjectGraph = 7,
};
enum MetaInfoField : uint32_t { kOpList = 2, kTags = 4, kTensorflowVersion = 5 };
enum TensorInfoField : uint32_t { kName = 1, kDtype = 2, kShape = 3, kSparse = 4, kComposite = 5 };
constexpr uint32_t kComponents = 2;
constexpr uint32_t kSaverVersion = 7;
constexpr int kDeepestComposite = 32;

// Gives back a TensorInfo with each tensor's name passed through `rename`, in a fixed order.
std::string map_tensor_names(std::string_view tensor_info, int depth,
                             const std::function<std::string_view(std::string_view)>& rename) {
  if (depth > kDeepestComposite) fail("a signature's tensor is nested too deeply");
  WireWriter out;
  for (WireReader in(tensor_info); in.next();) {
    WireWriter parts;
    if (in.field() == kName) {
      out.bytes(kName, rename(in.bytes()));
    } else if (in.field() == kSparse) {
      const std::string_view sparse = in.bytes();
      for (const uint32_t part : {1, 2, 3}) parts.bytes(part, rename(bytes_field(sparse, part)));
      out.bytes(kSparse, parts.view());
    } else if (in.field() == kComposite) {
      for (WireReader part(in.bytes()); part.next();) {
        part.field() == kComponents
            ? parts.bytes(kComponents, map_tensor_names(part.bytes(), depth + 1, rename))
            : parts.raw(part.whole_field());
      }
      out.bytes(kComposite, parts.view());
    } else {
      out.raw(in.whole_field());
    }
  }
  return out.take();
}

Endpoint decode_endpoint(std::string_view entry) {
  const std::string_view info = bytes_field(entry, 2);
  Endpoint endpoint = {
      .key = std::string(bytes_field(entry, 1)), .tensors = {}, .source_bytes = info};
  map_tensor_names(info, 0, [&](std::string_view name) {
    endpoint.tensors.emplace_back(name);
    return name;
  });
  for (WireReader in(info); in.next();) {
    if (in.field() == kDtype) endpoint.type = static_cast<DataType>(in.integer());
    if (in.field() == kShape) endpoint.shape = StaticShape::decode(in.bytes());
  }
  return endpoint;
}

std::string encode_endpoint(const Endpoint& endpoint) {
  size_t next = 0;
  const std::string renamed = map_tensor_names(endpoint.source_bytes, 0, [&](std::string_view) {
    expect(next < endpoint.tensors.size(), "a tensor for each component of an endpoint");
    return std::string_view(endpoint.tensors[next++]);
  });
  WireWriter out;
  if (next == 0 && !endpoint.tensors.empty()) out.bytes(kName, endpoint.tensors[0]);
  if (endpoint.type != DataType::kInvalid) out.integer(kDtype, static_cast<int>(endpoint.type));
  bool states_shape = endpoint.source_bytes.empty() || endpoint.shape.dims;
  for (WireReader in(renamed); in.next();) {
    states_shape |= in.field() == kShape;
    if (in.field() != kDtype && in.field() != kShape) out.raw(in.whole_field());
  }
  if (states_shape) out.bytes(kShape, endpoint.shape.encode());
  return out.take();
}

Signature decode_signature(std::string_view entry) {
  Signature signature = {.key = std::string(bytes_field(entry, 1))};
  for (WireReader in(bytes_field(entry, 2)); in.next();) {
    if (in.field() > 2) {
      signature.other_fields += in.whole_field();
    } else {
      (in.field() == 1 ? signature.inputs : signature.outputs)
          .push_back(decode_endpoint(in.bytes()));
    }
  }
  sort_by_key(signature.inputs);
  sort_by_key(signature.outputs);
  return signature;
}

std::string encode_signature(const Signature& signature) {
  WireWriter out;
  for (const Endpoint& input : signature.inputs) out.entry(1, input.key, encode_endpoint(input));
  for (const Endpoint& output : signature.outputs)
    out.entry(2, output.key, encode_endpoint(output));
  return out.raw(signature.other_fields).take();
}

std::optional<Saver> decode_saver(std::string_view saver_def) {
  if (saver_def.empty()) return std::nullopt;
  Saver saver = {std::string(bytes_field(saver_def, 1)), std::string(bytes_field(saver_def, 2)),
                 std::string(bytes_field(saver_def, 3)),
                 integer_field(saver_def, kSaverVersion) == 2};
  // Either of the two older versions stays as it came.
  saver.other_fields = saver.is_v2 ? fields_except(saver_def, {1, 2, 3, kSaverVersion})
                                   : fields_except(saver_def, {1, 2, 3});
  return saver;
}

std::string encode_saver(const Saver& saver) {
  WireWriter out;
  out.bytes(1, saver.filename_tensor).bytes(2, saver.save_tensor).bytes(3, saver.restore_op);
  out.raw(saver.other_fields);
  if (saver.is_v2) out.integer(kSaverVersion, 2);
  return out.take();
}

void read_meta_info(std::string_view meta_info, Model& model) {
  model.other_meta_info_fields += fields_except(meta_info, {kTags});
  for (const std::string_view op_def : repeated_bytes(bytes_field(meta_info, kOpList), 1))
    model.module->add_custom_op(op_def);
}

// Without an object graph, tf.saved_model.load takes the init op's signature for one that callers
// use, and fails if it needs an asset's placeholder. Every loader also looks in a collection.
bool needs_init_op_in_collection(const Model& model) {
  if (!model.object_graph.empty() || model.find_signature(kInitSignature) == nullptr) return false;
  return std::ranges::any_of(model.assets, [&](const Asset& asset) {
    const Value path = model.module->graph().find_tensor(asset.tensor);
    return path && path.node->is("Placeholder");
  });
}

// A train op that came in a collection goes back there: as a signature without inputs, it would
// fail tf.saved_model.load. Empty for any other.
std::string_view train_op_for_collection(const Model& model) {
  const Signature* train = model.find_signature(kTrainSignature);
  if (train == nullptr || train->outputs.size() != 1 || !train->outputs[0].source_bytes.empty() ||
      train->outputs[0].tensors.empty())
    return "";
  return train->outputs[0].tensors[0];
}

// TensorFlow's Python loaders fail on a version that PEP 440 does not allow, as "0.12.head" or
// "unknown". They compare only its numbers, and do without a version.
std::string_view parsable_version(std::string_view version) {
  constexpr std::string_view kDigits = "0123456789";
  size_t end = 0;
  for (const std::string_view number : split(version, '.')) {
    const size_t digits = std::min(number.find_first_not_of(kDigits), number.size());
    if (digits > 0) end += digits + (end > 0 ? 1 : 0);
    if (digits == 0 || digits < number.size()) break;
  }
  const std::string_view rest = version.substr(end);
  const std::string_view label = rest.substr(0, rest.find_last_not_of(kDigits) + 1);
  const bool is_known = label == "-rc" || label == "rc" || label == "-dev" || label == ".dev" ||
                        label == "-alpha" || label == "-beta";
  return end > 0 && is_known ? version : version.substr(0, end);
}

}  // namespace

Asset decode_asset(std::string_view asset_file_def) {
  return {std::string(bytes_field(bytes_field(asset_file_def, 1), kName)),
          std::string(bytes_field(asset_file_def, 2))};
}

std::vector<std::string> tags_of(std::string_view meta_graph_def) {
  const auto tags = repeated_bytes(bytes_field(meta_graph_def, kMetaInfo), kTags);
  return {tags.begin(), tags.end()};
}

void read_meta_graph(std::string_view meta_graph_def, Model& model) {
  model.tags = tags_of(meta_graph_def);
  for (WireReader in(meta_graph_def); in.next();) {
    if (in.field() > kObjectGraph) {
      model.other_meta_graph_fields += in.whole_field();
      continue;
    }
    const std::string_view item = in.bytes();
    if (in.field() == kMetaInfo) read_meta_info(item, model);
    if (in.field() == kSaver) model.saver = decode_saver(item);
    if (in.field() == kCollections) {
      model.collections.push_back(
          {std::string(bytes_field(item, 1)), std::string(bytes_field(item, 2))});
    }
    if (in.field() == kSignatures) model.signatures.push_back(decode_signature(item));
    if (in.field() == kAssets) model.assets.push_back(decode_asset(item));
    if (in.field() == kObjectGraph) model.object_graph = item;
  }
  sort_by_key(model.collections);
  if (const Collection* apart = model.find_collection(kSaverCollection);
      apart != nullptr && apart->items().size() == 1) {
    model.saver = decode_saver(apart->items()[0]);
    model.initializes_itself = true;
    std::erase_if(model.collections,
                  [](const Collection& each) { return each.key == kSaverCollection; });
  }
  sort_by_key(model.signatures);
  read_graph_def(bytes_field(meta_graph_def, kGraph), *model.module);
}

void write_meta_graph(const Model& model, const std::vector<std::string>& tags, WireWriter& out) {
  WireWriter meta_info;
  for (WireReader in(model.other_meta_info_fields); in.next();) {
    if (in.field() != kTensorflowVersion) {
      meta_info.raw(in.whole_field());
    } else if (const std::string_view version = parsable_version(in.bytes()); !version.empty()) {
      meta_info.bytes(kTensorflowVersion, version);
    }
  }
  for (const std::string& tag : tags) meta_info.bytes(kTags, tag);
  out.bytes(kMetaInfo, meta_info.view());
  out.nested(kGraph, [&] { write_graph_def(*model.module, out); });
  if (model.saver && model.initializes_itself && model.checkpoint.empty()) {
    constexpr uint32_t kBytesList = 2;
    const std::string list = WireWriter().bytes(1, encode_saver(*model.saver)).take();
    out.entry(kCollections, kSaverCollection, WireWriter().bytes(kBytesList, list).view());
  } else if (model.saver) {
    out.bytes(kSaver, encode_saver(*model.saver));
  }
  for (const Collection& collection : model.collections) {
    out.entry(kCollections, collection.key, collection.definition);
  }
  const bool moves_init_op = needs_init_op_in_collection(model);
  if (moves_init_op) {
    const Collection init = Collection::of_nodes("saved_model_main_op", {model.init_op()});
    out.entry(kCollections, init.key, init.definition);
  }
  const std::string train_op(train_op_for_collection(model));
  if (!train_op.empty() && model.find_collection(kTrainOpCollection) == nullptr)
    out.entry(kCollections, kTrainOpCollection, Collection::of_nodes("", {train_op}).definition);
  for (const Signature& signature : model.signatures) {
    if (moves_init_op && signature.key == kInitSignature) continue;
    if (!train_op.empty() && signature.key == kTrainSignature) continue;
    out.entry(kSignatures, signature.key, encode_signature(signature));
  }
  for (const Asset& asset : model.assets) {
    const std::string info = WireWriter().bytes(kName, asset.tensor).take();
    out.bytes(kAssets, WireWriter().bytes(1, info).bytes(2, asset.filename).view());
  }
  if (!model.object_graph.empty()) out.bytes(kObjectGraph, model.object_graph);
  out.raw(model.other_meta_graph_fields);
}

}  // namespace graphshard
