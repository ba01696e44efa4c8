#pragma once

#include "sharding/assignment.h"
#include "spmd/local_region.h"

namespace graphshard {

// Takes one node into the local program. It gets the operands in the layouts that the node's split
// takes; then the op runs on them, or the handler that its rule names does.
class OpPartitioner {
 public:
  OpPartitioner(LocalRegion& region, Node& node);

  void run();

  // What follows is for the code in `handlers`. Tensors are numbered as in a Rule.
  Node& node() const { return node_; }
  const Rule& rule() const { return rule_; }
  LocalRegion& region() const { return region_; }
  LocalBuilder& builder() const { return region_.builder(); }
  const Mesh& mesh() const { return all_.mesh; }

  int result_tensor(int result = 0) const { return node_.num_inputs() + result; }
  const Facts& facts(int tensor) const { return all_.facts.of(tensor_of(node_, tensor)); }
  const Dims& sizes(int tensor) const {
    return all_.facts.laid_out_sizes(tensor_of(node_, tensor));
  }
  int rank(int tensor) const { return static_cast<int>(sizes(tensor).size()); }
  const Layout& layout(int tensor) const { return *split_.layouts[tensor]; }
  Split split(int tensor, int dimension) const { return layout(tensor).at(dimension); }
  Size begin(int tensor, int d) const {
    return builder().begin(sizes(tensor)[d], split(tensor, d));
  }
  Size extent(int tensor, int d) const {
    return builder().extent(sizes(tensor)[d], split(tensor, d));
  }
  // Unknown where the tensor is split.
  Dims unsplit_sizes(int tensor) const;
  // `shard_ranges` and `fetch_ranges`, for a tensor of the node.
  std::vector<Range> ranges(int tensor, int dimension) const;
  Value fetch(int operand, int dimension, std::span<const Range> wanted);
  // An operand with all of a dimension that the op splits, if that takes no collective; else null.
  Value unsplit_along(int operand, int dimension);
  const Layout& held_by(Value handle) const { return *all_.sharded.held_by(handle); }
  // About the size of the tensor, of one shard, and of one that is 1 long in `dimension`.
  double total_bytes(int tensor) const { return all_.facts.total_bytes(tensor_of(node_, tensor)); }
  double bytes(int tensor) const;
  double bytes_across(int tensor, int dimension) const;
  // The dimension of `tensor` that an element of a constant operand names.
  int dimension_in(int operand, int tensor, size_t position = 0) const;

  // The elements of an integer operand of known size, as the whole tensor has them.
  std::vector<Size> elements(int operand);
  // Those of a shape operand, as this device needs them.
  std::vector<Size> local_shape(const ShapeOperand& shape, const Layout* held = nullptr);
  void set_elements(int operand, const std::vector<Size>& elements);

  // Fails the call unless `holds`; see `LocalBuilder::require`. Ask before the kernel runs.
  void require(Value holds, std::string_view fault, const std::vector<Size>& numbers = {});
  // The same, unless an operand's dimension has the `expected` size, whose `value` that is.
  void require_size(int operand, int dimension, Dim expected, Size value);
  // Gives the value of a size that first appears in a result.
  void define_new_size(Dim size, Size value);

  // The op itself, on `operands`. Its outputs become `results`.
  Node* run_kernel();
  // Places a stateful node among the side effects, after those that came before.
  Node* in_order(Node* stateful);
  Value read_variable(Value handle, AttrValue type);

  std::vector<Value> operands;
  std::vector<Value> results;

 private:
  bool is_split() const { return axes_in(assignment_) != 0; }
  void fold_to_constants();
  bool is_padded(int factor) const;
  Size least_length(int factor);
  Size broadcast_size(int factor);
  void define_new_sizes();
  void check_operand_sizes();
  void check_shape_operand(const ShapeOperand& shape);
  void check_result_sizes();
  void prepare_operands();
  void stretch(int operand, int dimension);
  Value stage_variable(int operand);
  void unstage_variable(int operand, Value scratch);
  void state_kernel_results();
  void define_results();

  LocalRegion& region_;
  Node& node_;
  Partitioning& all_ = region_.partitioning();
  const Rule& rule_ = all_.facts.rule(node_);
  const OpSplit& split_ = all_.sharded.split_of(node_);
  Assignment assignment_ =
      split_.assignment != nullptr ? *split_.assignment : Assignment(rule_.factors.size());
  std::vector<Node*> earlier_effects_;
  std::vector<std::pair<int, Value>> staged_variables_;
  std::vector<Node*> checks_;  // Those that no node waits for yet.
  Node* kernel_ = nullptr;
  bool runs_once_ = all_.facts.runs_once(node_);
  bool is_in_order_ = false;
};

// Attrs that describe the whole tensors, or where the model used to run, do not carry over.
void drop_stale_attrs(Node& copy);

// Checks the `Partitioning::equated_sizes` of a value that has just been defined.
void check_equated_sizes(LocalRegion& region, Value value);

}  // namespace graphshard
