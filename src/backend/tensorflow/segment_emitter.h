#pragma once

#include <absl/container/flat_hash_map.h>

#include <span>
#include <vector>

#include "backend/tensorflow/function_library.h"
#include "backend/tensorflow/segments.h"
#include "local/value_sizes.h"

namespace graphshard {

// Makes the functions of segments. Equal segments, such as a transformer's layers, share one, which
// takes its variables as arguments. Handles are made in functions too: at the top level each node
// costs start-up time.
class SegmentEmitter {
 public:
  SegmentEmitter(const LocalProgram& program, const Target& target, FunctionLibrary& library)
      : program_(program), target_(target), library_(library) {}

  Forms& forms() { return forms_; }

  // Whether all devices' shards of the segment's variables have the same shapes.
  bool has_even_variables(const Segment& segment) const;
  // The function to call with the segment's inputs, and then its handles if it takes them.
  Function& function_for(const Segment& segment, bool takes_handles);
  // For each device, a function that gives these handles.
  std::vector<Function*> handle_makers(std::span<Node* const> handles);

  // The handle of one device's shard.
  Node* make_handle(const Node& handle, int device, Graph& into) const;
  // Makes a While or a Case of the copy of a loop or a conditional that each device runs alone.
  void convert_regions(const Node& owner, Node& made);

 private:
  // What stands, in a function, for the nodes that were copied into it and for other values.
  struct Copies {
    absl::flat_hash_map<const Node*, Node*> members;
    absl::flat_hash_map<Value, Value> operands;
    absl::flat_hash_map<std::string_view, Value> constants;
  };

  const ShardedVariable* split_variable(const Node& handle) const;
  EncodedAttr shard_shape(const Node& handle, int device) const;
  bool is_even(const Node& handle) const;
  void fill(Function& function, const Segment& segment, bool takes_handles);
  void copy_nodes(std::span<Node* const> nodes, Graph& into, Copies& copies);
  void add_fences(std::span<Node* const> nodes, Graph& into, const Copies& copies);
  Value copy_of(Value value, Graph& into, Copies& copies);

  const LocalProgram& program_;
  const Target& target_;
  FunctionLibrary& library_;
  Forms forms_;
  absl::flat_hash_map<uint32_t, Function*> functions_;  // By form.
  absl::flat_hash_map<const Function*, ValueSizes> sizes_;
};

}  // namespace graphshard
