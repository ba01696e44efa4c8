// A TF2 SavedModel's object graph: the Python objects that were saved, and their functions.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/types.h"

namespace graphshard {

// One tensor among a function's nested arguments or results.
struct TensorLeaf {
  std::string name;  // The spec's own name, else the dictionary keys that lead to it; may be empty.
  DataType type = DataType::kInvalid;
  StaticShape shape = {};
};

// One trace of a saved function.
struct ConcreteFunction {
  std::string_view name;  // In the library.
  std::vector<TensorLeaf> arguments = {};
  std::vector<TensorLeaf> results = {};
  // Whether the leaves are all there is: a sparse or ragged value has tensors that none describes.
  bool arguments_are_plain = true;
  bool results_are_plain = true;
  // The arguments as Python has them, such as "(float32[?,3], False)".
  std::string call = {};
  // Whether True is among the arguments, as in a trace for `training=True`.
  bool has_true_argument = false;
  // The objects that its last inputs stand for.
  std::vector<size_t> captures = {};
  std::string_view message = {};  // The SavedConcreteFunction.
};

struct SavedObject {
  // The numbers are the message's fields.
  enum class Kind : uint8_t {
    kOther = 0,
    kAsset = 5,
    kFunction = 6,
    kVariable = 7,
    kConcreteFunction = 8,
    kConstant = 9,
    kResource = 10,
  };

  Kind kind = Kind::kOther;
  std::string_view details = {};  // The message of that kind.
  std::vector<std::pair<std::string_view, size_t>> children = {};
};

class ObjectGraph {
 public:
  // The result points into `saved_object_graph`.
  explicit ObjectGraph(std::string_view saved_object_graph);

  const std::vector<SavedObject>& objects() const { return objects_; }
  // The shortest chain of attributes from the root, such as "encoder.call".
  std::string path(size_t object) const;
  // What the keys of an object's values in a checkpoint begin with.
  std::string checkpoint_path(size_t object) const;
  // By any chain of attributes, with "." or "/" between them; null if there is none.
  const SavedObject* find(std::string_view path) const;

  // The functions that have a trace, nearest the root first, without TensorFlow's own.
  std::vector<size_t> saved_functions() const;
  std::vector<ConcreteFunction> traces_of(const SavedObject& function) const;
  // By library name, with the objects that each captures.
  std::map<std::string_view, std::vector<size_t>> captures_by_function() const;

 private:
  // How an object is first reached. An optimizer's slot is reached from its variable.
  struct Step {
    bool reached = false;
    size_t parent = 0;
    std::string_view name = {};
    std::optional<size_t> optimizer = {};
  };

  void find_shortest_paths(const std::vector<std::string_view>& messages);
  std::vector<std::string_view> attributes_to(size_t object) const;
  std::vector<size_t> captures_of(std::string_view saved_concrete_function) const;

  std::vector<SavedObject> objects_;
  std::vector<Step> steps_;
  std::vector<size_t> breadth_first_;
  std::map<std::string_view, std::string_view> concrete_functions_;
};

}  // namespace graphshard
