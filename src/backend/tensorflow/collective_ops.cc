// An instance key is tied for good to the first shape that it meets, in all models of a process.
// So rows are padded to one of a few thousand lengths, whose number is in the key.
#include "backend/tensorflow/collective_ops.h"

#include <farmhash.h>

#include "model/edits/variable_sources.h"
#include "support/error.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr std::string_view kReduce = "CollectiveReduceV2";
constexpr std::string_view kGather = "CollectiveGatherV2";
constexpr std::string_view kReduceScatter = "CollectiveReduceScatterV2";
constexpr std::string_view kAllToAll = "CollectiveAllToAllV2";

// A length is at most this many steps, and a step is a power of two: padding stays under 2%.
constexpr int64_t kMostSteps = 128;
constexpr int64_t kStepSizes = 32;
constexpr int64_t kKeysForEachOp = kMostSteps * kStepSizes;

struct KeyedLength {
  Sizes length;
  Sizes number;
};

KeyedLength keyed_length(SizeBuilder& b, const Sizes& least) {
  const Sizes last = b.subtract(b.largest(b.join({least, {1}})), {1});
  std::vector<int64_t> limits;
  for (int64_t k = 0; k + 1 < kStepSizes; ++k) limits.push_back(kMostSteps << k);
  Sizes octave;
  Sizes step;
  if (last.is_known()) {
    octave = {std::ranges::upper_bound(limits, last.known[0]) - limits.begin()};
    step = {int64_t{1} << octave.known[0]};
  } else {
    Builder& host = b.host();
    const Value passed = host.op("GreaterEqual", {last.computed, b.as_int64(Sizes(limits))});
    octave = Sizes(host.op("Sum", {host.cast(passed, DataType::kInt64), host.integer(0)},
                           {{"keep_dims", attr::boolean(true)}}));
    step = Sizes(host.op("LeftShift", {b.as_int64({1}), octave.computed}));
  }
  const Sizes full_steps = b.divide(last, step);
  return {b.multiply(b.add(full_steps, {1}), step),
          b.add(b.multiply(octave, {kMostSteps}), full_steps)};
}

// Ops of two models that meet under one key then agree in all that TensorFlow compares.
int64_t group_key(std::vector<std::string_view> devices, std::string_view op, DataType type) {
  std::ranges::sort(devices);
  return util::Fingerprint32(fmt::format("{} {} {}", op, type_name(type), join(devices, " "))) >>
         1U;
}

NewAttrs attrs_of(std::string_view op, Reduction reduction) {
  constexpr std::array<std::string_view, 5> kMergeOps = {"", "Add", "Mul", "Min", "Max"};
  NewAttrs attrs = {{"communication_hint", attr::string("nccl")}};
  if (op == kReduce || op == kReduceScatter) {
    attrs.push_back({"merge_op", attr::string(kMergeOps[static_cast<size_t>(reduction)])});
    attrs.push_back({"final_op", attr::string("Id")});
  }
  return attrs;
}

// Over NCCL, TensorFlow's all-to-all knows only the GPUs of its own process. Without NCCL, its keys
// for pairs of devices clash from 12 on.
bool has_all_to_all(const ReplicaGroup& group) {
  const Target& target = group.target();
  const auto is_near = [&](int device) {
    return target.hosts[device] == target.hosts[group.device(0)];
  };
  return target.has_gpus ? std::ranges::all_of(group.devices(), is_near) : group.size() < 12;
}

Value bitcast(Builder& b, Value tensor, DataType type) {
  return tensor.type() == type ? tensor : b.bitcast(tensor, type);
}

// The ops that only move data take no bfloat16, but halves of the same bits.
Value movable(Builder& b, Value tensor) {
  return tensor.type() == DataType::kBfloat16 ? bitcast(b, tensor, DataType::kHalf) : tensor;
}

Value pick_rows(Builder& b, Value buffer, Value rows, int count) {
  return b.op("GatherV2", {b.op("Reshape", {buffer, b.integers({count, -1})}), rows, b.integer(0)});
}

// InvertPermutation would bring it to the host.
Value inverse(Builder& b, Value permutation, int count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Value column = b.op("ExpandDims", {b.integers(numbers, DataType::kInt64), b.integer(1)});
  return b.op("ArgMax", {b.op("Equal", {column, permutation}), b.integer(1)});
}

// One call on each place, with that place's value of each of `operands`.
Bundle on_each_place(const ReplicaGroup& group, std::string_view step,
                     const std::vector<Bundle>& operands,
                     const std::function<Value(Builder&, const Bundle&)>& body) {
  Bundle results;
  for (int place = 0; place < group.size(); ++place) {
    const Bundle own = mapped(operands, [&](const Bundle& all) { return all[place]; });
    results.push_back(group.run(place, step, {own}, [&](Builder& b, const Bundle& args) {
      return Bundle{body(b, args)};
    })[0]);
  }
  return results;
}

Bundle in_order_of_rows(const ReplicaGroup& group, const Bundle& buffers, const Bundle& places,
                        bool moves) {
  return on_each_place(group, fmt::format("rank {}", moves), {buffers, places},
                       [&](Builder& b, const Bundle& args) {
                         const Value rows = pick_rows(b, args[0], args[1], group.size());
                         return moves ? movable(b, rows) : rows;
                       });
}

Bundle in_order_of_places(const ReplicaGroup& group, const Bundle& buffers, const Bundle& places) {
  const DataType type = group.nodes()[0]->input(0).type();
  return on_each_place(group, fmt::format("unrank {}", type_name(type)), {buffers, places},
                       [&](Builder& b, const Bundle& args) {
                         const Value rows = inverse(b, args[1], group.size());
                         return bitcast(b, pick_rows(b, args[0], rows, group.size()), type);
                       });
}

}  // namespace

// GPUs keep int32 tensors in the host's memory, where NCCL cannot reach them.
bool CollectiveOps::can_do(const ReplicaGroup& group) {
  const Node& first = *group.nodes()[0];
  constexpr std::array kTypes = {DataType::kFloat, DataType::kDouble, DataType::kHalf,
                                 DataType::kBfloat16, DataType::kInt64};
  if (!is_one_of(first.input(0).type(), kTypes)) return false;
  if (first.is(kReduceScatterOp)) return group.target().has_gpus || has_all_to_all(group);
  return !first.is(kAllToAllOp) || has_all_to_all(group);
}

std::vector<Bundle> CollectiveOps::emit(const ReplicaGroup& group, const Bucket& bucket) {
  const Node& first = *group.nodes()[0];
  // On GPUs the op for an all-reduce takes no bfloat16, so that is done in its two halves.
  const bool is_halved = first.is(kAllReduceOp) && group.target().has_gpus &&
                         first.input(0).type() == DataType::kBfloat16;
  const int64_t rows = is_halved ? group.size() : 1;
  Value number;
  const Exchange exchange = bucket.exchange([&](SizeBuilder& b, const Sizes& length) {
    const KeyedLength keyed = keyed_length(b, b.divide(b.add(length, {rows - 1}), {rows}));
    number = b.reshape(b.as_int32(keyed.number), {});
    return b.multiply(keyed.length, {rows});
  });
  Bundle buffers;
  Bundle lengths;
  for (int place = 0; place < group.size(); ++place) {
    const Stage pack = exchange.pack(place);
    const Bundle packed =
        group.run(place, "keyed " + pack.key, {pack.inputs}, [&](Builder& b, const Bundle& args) {
          SizeBuilder sizes(b, group.target());
          const Value buffer = pack.body(sizes, args)[0];
          return Bundle{buffer, number};
        });
    buffers.push_back(packed[0]);
    lengths.push_back(packed[1]);
  }
  if (first.is(kReduceScatterOp) || is_halved) buffers = reduce_scatter(group, buffers, lengths);
  if (first.is(kAllGatherOp) || is_halved) buffers = gather(group, buffers, lengths);
  if (first.is(kAllReduceOp) && !is_halved) buffers = run(group, kReduce, buffers, lengths);
  if (first.is(kAllToAllOp)) {
    const Bundle arrived = all_to_all(group, buffers, lengths);
    buffers = in_order_of_places(group, arrived, places_of_rows(group, kAllToAll));
  }
  std::vector<Bundle> results;
  for (int place = 0; place < group.size(); ++place) {
    const Stage unpack = exchange.unpack(place);
    results.push_back(group.run(place, "keyed " + unpack.key, {{buffers[place]}, unpack.inputs},
                                [&](Builder& b, const Bundle& args) {
                                  SizeBuilder sizes(b, group.target());
                                  return unpack.body(sizes, args);
                                }));
  }
  return results;
}

void CollectiveOps::put_in_order(Node* loop) {
  for (Node*& last : last_) {
    if (last != nullptr) loop->add_control(last);
    last = loop;
  }
}

Bundle CollectiveOps::run(const ReplicaGroup& group, std::string_view op, const Bundle& operands,
                          const Bundle& lengths) {
  if (++count_ >= INT32_MAX / kKeysForEachOp) fail("there are too many collective ops for keys");
  const NewAttrs attrs = attrs_of(op, reduction_of(*group.nodes()[0]));
  const auto name_of = [&](int device) -> std::string_view {
    return group.target().devices[device];
  };
  const int64_t key = group_key(mapped(group.devices(), name_of), op, operands[0].type());
  std::vector<Node*> members;
  for (int place = 0; place < group.size(); ++place) {
    Builder b = group.on(place);
    Value instance = b.integer(count_ * kKeysForEachOp);
    if (!lengths.empty()) instance = b.op("AddV2", {lengths[place], instance});
    members.push_back(
        b.node(op, {operands[place], b.integer(group.size()), b.integer(key), instance}, attrs));
    if (Node* last = last_[group.device(place)]) members.back()->add_control(last);
  }
  // A run that needed only some members' results would start only those, and hang.
  Node* all_done = group.on(0).after(members);
  Bundle results;
  for (int place = 0; place < group.size(); ++place) {
    last_[group.device(place)] = all_done;
    results.push_back(group.on(place).op("Identity", {members[place]->output()}));
    results.back().node->add_control(all_done);
  }
  return results;
}

const Bundle& CollectiveOps::places_of_rows(const ReplicaGroup& group, std::string_view op) {
  Bundle& places = places_of_rows_[{op, group.devices()}];
  if (!places.empty()) return places;
  // A Session sets up collectives only for a run that has a gather or an all-reduce.
  if (op != kGather) places_of_rows(group, kGather);
  Bundle own;
  for (int place = 0; place < group.size(); ++place) {
    Builder b = group.on(place);
    own.push_back(b.op("Fill", {b.integers({op == kGather ? 1 : group.size()}),
                                b.integer(place, DataType::kInt64)}));
  }
  return places = run(group, op, own, {});
}

Bundle CollectiveOps::gather(const ReplicaGroup& group, const Bundle& rows, const Bundle& lengths) {
  const Bundle& places = places_of_rows(group, kGather);
  Bundle moved;
  for (int place = 0; place < group.size(); ++place) {
    Builder b = group.on(place);
    moved.push_back(movable(b, rows[place]));
  }
  return in_order_of_places(group, run(group, kGather, moved, lengths), places);
}

Bundle CollectiveOps::all_to_all(const ReplicaGroup& group, const Bundle& rows,
                                 const Bundle& lengths) {
  const Bundle ranked = in_order_of_rows(group, rows, places_of_rows(group, kAllToAll), true);
  return run(group, kAllToAll, ranked, lengths);
}

// Only NCCL implements the op for this. An all-to-all moves the same bytes, and runs anywhere.
Bundle CollectiveOps::reduce_scatter(const ReplicaGroup& group, const Bundle& rows,
                                     const Bundle& lengths) {
  constexpr std::array<std::string_view, 5> kReducingOps = {"", "Sum", "Prod", "Min", "Max"};
  const bool has_terms = has_all_to_all(group);
  const Bundle arrived =
      has_terms
          ? all_to_all(group, rows, lengths)
          : run(group, kReduceScatter,
                in_order_of_rows(group, rows, places_of_rows(group, kGather), false), lengths);
  const DataType type = rows[0].type();
  const std::string_view reducing_op =
      kReducingOps[static_cast<size_t>(reduction_of(*group.nodes()[0]))];
  return on_each_place(group, fmt::format("reduce rows {}", type_name(type)), {arrived},
                       [&](Builder& b, const Bundle& args) {
                         return b.op(reducing_op, {bitcast(b, args[0], type), b.integer(0)});
                       });
}

void add_roll_call(Model& model, const Target& target) {
  // NCCL sets itself up in its first op, which takes minutes on many hosts.
  constexpr float kSecondsToMeet = 300;
  Graph& graph = model.module->graph();
  NewAttrs attrs = attrs_of(kReduce, Reduction::kAdd);
  attrs.push_back({"timeout_seconds", attr::real(kSecondsToMeet)});
  const int64_t key =
      group_key({target.devices.begin(), target.devices.end()}, kReduce, DataType::kFloat);
  Node* earlier = graph.find_tensor(model.init_op()).node;
  std::vector<Node*> members;
  for (const std::string& device : target.devices) {
    Builder b(graph, "graphshard/roll_call", device);
    const Value one = b.op("Fill", {b.integers({1}), b.number(1, DataType::kFloat)});
    // The ops of the entries count from 1.
    members.push_back(b.node(
        kReduce, {one, b.integer(target.num_devices()), b.integer(key), b.integer(0)}, attrs));
    if (earlier != nullptr) members.back()->add_control(earlier);
  }
  extend_init_op(model, members);
}

}  // namespace graphshard
