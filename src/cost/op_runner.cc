#include "cost/op_runner.h"

#include "cost/workspace.h"
#include "local/host_work.h"
#include "ops/traits.h"

namespace graphshard {
namespace {

constexpr int64_t kNoVariable = -1;

bool holds_tensors(Value value) {
  return value.type() == DataType::kResource || value.type() == DataType::kVariant;
}

int64_t variable_read_by(const Node& node, const Frame& frame) {
  return node.is("ReadVariableOp") ? frame[node.input(0)].variable : kNoVariable;
}

double bytes_of_operands(const Node& node, const Frame& frame) {
  double bytes = 0;
  for (const Value input : node.inputs()) bytes += frame[input].bytes;
  return bytes;
}

// Only programs for GPUs have work on a host.
bool stays_on_host(Value value) {
  return value.node->has_attr(kOnHostAttr) && std::ranges::all_of(value.node->uses(), [](Use use) {
           return use.user->has_attr(kOnHostAttr) || is_function_result(*use.user);
         });
}

// A process's other devices are seldom all in such a kernel when one is, least of all other stages.
double share_of_scratch(const LocalProgram& local, const CostModel& cost) {
  const double others = local.step.has_stages() ? 1.0 / 3 : 2.0 / 3;
  const double devices = cost.sharers(cost.mesh().splitting_axes());
  return (1 + others * (devices - 1)) / devices;
}

}  // namespace

OpWork OpRunner::run(Node& node, Frame& frame, const Origin& origin) {
  const Stores stores = traits_of(node).stores;
  const bool is_cpu = cost_.hardware().is_cpu;
  // A GPU's part of an input is a copy of what lies on the host.
  const bool is_view = takes_rows(node) && (is_cpu || !node.input(0).node->is("EnsureShape"));
  const bool is_folded = !is_cpu && fold(node, frame);
  absl::InlinedVector<Held, 2> results;
  for (const Value output : node.outputs()) {
    const double bytes = holds_tensors(output) ? 0 : bytes_of(output, frame);
    if (is_folded) {
      results.push_back({bytes});
      continue;
    }
    results.push_back(
        {bytes, is_view ? frame[node.input(0)].buffer : buffer_for(output, bytes, frame, origin)});
  }
  for (int i = 0; i < node.num_outputs(); ++i) frame.define(node.output(i), results[i]);
  if (stores.operand >= 0) {
    const Buffer container = stores.operand == 0 ? results[0].buffer : frame[node.input(0)].buffer;
    const Held& stored = frame[node.input(stores.operand)];
    memory_.keep(container, stores.copies ? memory_.allocate(stored.bytes, origin) : stored.buffer);
  }
  write_variables(node, frame, origin);
  const OpWork work = is_view ? OpWork() : work_in(node, frame);
  if (is_cpu && work.cpu_scratch_bytes > 0)
    memory_.allocate_briefly(work.cpu_scratch_bytes * share_of_scratch(local_, cost_), origin);
  if (const double workspace = is_cpu ? 0 : gpu_workspace_bytes(node, local_); workspace > 0)
    memory_.allocate_briefly(workspace, origin);
  return work;
}

// Grappler computes what follows from constants beforehand, and a GPU keeps for good those results
// that other kernels read. Returns whether the node is folded so.
bool OpRunner::fold(Node& node, const Frame& frame) {
  const auto is_constant = [&](Value input) {
    return input.node->is("Const") || folded_.contains(input);
  };
  if (!node.inputs().empty() && !node.is_stateful() &&
      std::ranges::all_of(node.inputs(), is_constant) &&
      std::ranges::none_of(node.outputs(), holds_tensors)) {
    for (const Value output : node.outputs()) {
      folded_[output] = std::ranges::any_of(node.uses(), [](Use use) {
        return is_collective(*use.user) || has_regions(*use.user) || is_function_result(*use.user);
      });
      if (folded_[output]) memory_.allocate_for_good(bytes_of(output, frame), node.origin());
    }
    return true;
  }
  for (const Value input : node.inputs()) {
    const auto folded = folded_.find(input);
    if (folded != folded_.end() && !std::exchange(folded->second, true))
      memory_.allocate_for_good(frame[input].bytes, input.node->origin());
  }
  return false;
}

// TensorFlow does not copy a Slice of whole rows, as a device takes of a replicated tensor.
bool OpRunner::takes_rows(Node& node) const {
  if (!node.is("Slice") || local_.work.contains(&node)) return false;
  const auto whole = local_.shapes.find(node.input(0));
  const auto part = local_.shapes.find(node.output());
  if (whole == local_.shapes.end() || part == local_.shapes.end() || part->second.empty())
    return false;
  return whole->second.size() == part->second.size() &&
         std::equal(part->second.begin() + 1, part->second.end(), whole->second.begin() + 1);
}

OpWork OpRunner::work_in(Node& node, const Frame& frame) const {
  if (const auto stated = local_.work.find(&node); stated != local_.work.end())
    return stated->second;
  if (node.num_outputs() == 0) return streaming_work(node, bytes_of_operands(node, frame), 0);
  const double written = frame[node.output()].bytes;
  const double read =
      traits_of(node).work == Work::kGathers ? written : bytes_of_operands(node, frame);
  return streaming_work(node, read + written, written / element_bytes(node.output().type()));
}

// A size that only the run knows, such as that of a shard's own indices, is guessed from the node's
// neighbours.
double OpRunner::bytes_of(Value value, const Frame& frame) const {
  if (const std::optional<double> noted = local_.bytes_of(value)) return *noted;
  const Node& node = *value.node;
  for (const Use use : node.uses()) {
    if (use.input == 0 && use.user->input(0) == value && is_collective(*use.user))
      return declared_bytes(*use.user);
  }
  if (const int64_t variable = variable_read_by(node, frame); variable != kNoVariable)
    return shard_bytes_of(variable);
  // A further result of unknown rank is a kernel's reserve, such as a batch normalization's.
  if (has_trait(node, kReadsShape) || (value.index > 0 && local_.bytes_of({value.node, 0})))
    return Held().bytes;
  double largest = 0;
  for (const Value input : node.inputs())
    largest = std::max(largest, frame[input].bytes / element_bytes(input.type()));
  return element_bytes(value.type()) * largest;
}

LiveRanges::Buffer OpRunner::buffer_for(Value output, double bytes, const Frame& frame,
                                        const Origin& origin) {
  const Node& node = *output.node;
  if (const int64_t variable = variable_read_by(node, frame); variable != kNoVariable)
    return buffer_of_variable(variable);
  if (stays_on_host(output)) return LiveRanges::kNone;
  if (node.is("Const")) {
    memory_.allocate_for_good(bytes, origin);
    return LiveRanges::kNone;
  }
  if (has_trait(node, kAliasesOperand))
    return frame[node.input(node.is("IdentityN") ? output.index : 0)].buffer;
  if (holds_tensors(output)) {
    if (node.num_inputs() > 0 && holds_tensors(node.input(0))) return frame[node.input(0)].buffer;
    return memory_.allocate(traits_of(node).stores.operand < 0 ? bytes_of_operands(node, frame) : 0,
                            origin);
  }
  const bool is_in_place = has_trait(node, kElementwise) || has_trait(node, kInPlace);
  for (int i = 0; is_in_place && i < node.num_inputs(); ++i) {
    const Value input = node.input(i);
    if (input.type() == output.type() && frame.is_last_use(input, node) &&
        memory_.can_overwrite(frame[input].buffer, bytes))
      return frame[input].buffer;
  }
  return memory_.allocate(bytes, origin);
}

double OpRunner::shard_bytes_of(int64_t variable) const {
  const ShardedVariable& sharded = local_.variables[variable];
  const int first = cost_.mesh().neighbour(0, sharded.devices.axes, sharded.devices.place);
  return static_cast<double>(bytes_on_device(sharded, cost_.mesh(), first));
}

LiveRanges::Buffer OpRunner::buffer_of_variable(int64_t variable) {
  const auto [entry, is_new] = variable_buffers_.try_emplace(variable);
  if (is_new) {
    entry->second = memory_.allocate(0, {});
    memory_.give_to_variable(entry->second);
  }
  return entry->second;
}

// A variable that is written while its old value is still to be read needs room for both.
void OpRunner::write_variables(const Node& node, const Frame& frame, const Origin& origin) {
  if (node.num_inputs() == 0 || frame[node.input(0)].variable == kNoVariable) return;
  if (declared_effect(node) != Effect::kWritesVariables) return;
  for (const Value input : node.inputs()) {
    const auto read = variable_buffers_.find(frame[input].variable);
    if (read == variable_buffers_.end()) continue;
    if (memory_.is_held(read->second))
      memory_.take_from_variable(read->second, shard_bytes_of(read->first), origin);
    variable_buffers_.erase(read);
  }
  if (!node.is("AssignVariableOp")) return;
  const Buffer value = frame[node.input(1)].buffer;
  if (!memory_.was_made_since(value, 1)) return;
  memory_.give_to_variable(value);
  variable_buffers_[frame[node.input(0)].variable] = value;
}

}  // namespace graphshard
