#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "graphshard/model_files.h"

namespace graphshard {

// What a model holds. Shapes read "[?,3]"; `function` is empty for what stands at the top level.
struct Inspection {
  struct Tensor {
    std::string key;
    std::string name;
    std::string type;
    std::string shape;
  };
  struct Signature {
    std::string key;
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
  };
  struct SavedFunction {
    std::string name;                 // As --function takes it.
    std::vector<std::string> traces;  // The arguments of each.
  };
  struct Variable {
    std::string name;
    std::string type;
    std::string shape;
    int64_t bytes;  // 0 where the shape or the type leaves it open.
    std::string device;
    std::string function;
  };
  struct Function {
    std::string name;
    size_t nodes;
    size_t arguments;
    size_t results;
  };
  struct Loop {
    std::string name;
    std::string kind;  // "While", or "frame" for one made of Enter, Merge and Exit nodes.
    std::string function;
  };
  struct TpuCluster {
    std::string name;
    std::string function;
    size_t nodes = 0;
    int64_t replicas = 0;   // 0 where no metadata says.
    size_t host_nodes = 0;  // Marked for outside compilation.
  };
  // The innermost TF1 loop around a TPUCompile node.
  struct HostLoop {
    struct Argument {
      std::string enter;
      std::string exit;  // Empty for a value that the loop does not return.
    };
    std::string compile;
    std::string name;
    std::string condition;
    std::string function;
    std::map<std::string, std::string> function_attrs;  // Values are in the `.gs` text form.
    std::vector<Argument> arguments;
    std::vector<std::string> members;
  };

  std::string file;
  std::string format;
  int producer = 0;
  std::vector<std::string> tags;
  std::vector<std::string> other_tags;  // "a,b" for each meta graph that was not chosen.
  std::string checkpoint;
  std::vector<std::string> assets;
  size_t nodes = 0;  // With those in functions.
  std::vector<Signature> signatures;
  // Where there is no signature: the placeholders, and the tensors that nothing reads.
  Signature loose_ends;
  // Of a TPU's training graph: its infeed's tensors, and the logits and other tensors in its
  // clusters that an inference model is likely to give. Their keys say what they are.
  Signature tpu_ends;
  std::vector<SavedFunction> saved_functions;
  std::vector<Variable> variables;
  std::vector<std::pair<std::string, size_t>> ops;  // The most frequent first.
  std::vector<std::string> unknown_ops;
  std::vector<Function> functions;
  std::vector<Loop> loops;
  std::vector<TpuCluster> tpu_clusters;
  std::vector<HostLoop> host_loops;

  int64_t variable_bytes() const;
  // Long lists are cut short; the JSON has everything.
  std::string to_text() const;
  std::string to_json() const;
};

// Raises Error.
Inspection inspect(const ModelSource& source);

}  // namespace graphshard
