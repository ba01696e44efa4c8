// Rows go between the shards of a batch and the owners of their experts by all-to-alls, whose sizes
// follow from the rows' indices. An index that is out of range stays so, and fails as it did.
#include "sharding/experts.h"
#include "spmd/handlers.h"

namespace graphshard {
namespace {

class Router {
 public:
  explicit Router(OpPartitioner& n) : n_(n) {}

  void run() {
    switch (route_.kind) {
      case Route::Kind::kPartition:
        return partition();
      case Route::Kind::kGather:
        return gather();
      case Route::Kind::kStitch:
        return stitch();
      case Route::Kind::kScatter:
        return scatter();
    }
  }

 private:
  // What each device knows of one expert's rows.
  struct Rows {
    Value homes;  // For each place and row, whether that place's shard of the batch has the row.
    Value own;    // The indices of this device's, within its shard.
  };

  Value indices_of(size_t expert) {
    return b_.flatten(b_.cast(n_.operands[route_.indices[expert]], DataType::kInt64));
  }

  Value places(int64_t first) {
    return b_.op("Range", {b_.scalar(first), b_.scalar(num_places_), b_.scalar(1)});
  }

  Rows rows_of(size_t expert) {
    const Value indices = indices_of(expert);
    const Size count = b_.global_size(n_.sizes(route_.batch)[0]);
    const Value bounds = b_.scalar(b_.bound(count, split_, Size(places(1))));
    const Value is_past = b_.op("GreaterEqual", {indices, b_.with_trailing(bounds, 1)});
    const Value home = b_.reduce("Sum", b_.cast(is_past, DataType::kInt64), {0}, false);
    const Value is_here = b_.op("Equal", {home, b_.scalar(b_.shard_index(split_.axes))});
    const Value here =
        b_.op("GatherV2", {indices, b_.flatten(b_.op("Where", {is_here})), b_.integer(0)});
    return {b_.op("Equal", {b_.with_trailing(places(0), 1), home}),
            b_.op("Sub", {here, b_.scalar(n_.begin(route_.batch, 0))})};
  }

  // The rows' numbers, place by place.
  Value by_home(const Rows& rows) {
    return b_.op("GatherV2", {b_.op("Where", {rows.homes}), b_.integer(1), b_.integer(1)});
  }

  // On the owner, the rows in that order. The other devices have none.
  Value reordered(Value rows, Value order, int owned) {
    return b_.op("GatherV2", {rows, b_.slice(order, 1, 0, 0, n_.extent(owned, 0)), b_.integer(0)});
  }

  Value all_to_all(Value rows, Value counts, int owned) {
    const Value arrived =
        b_.collective(kAllToAllOp, {rows, counts}, split_.axes, n_.bytes(owned),
                      {{"dimension", attr::integer(0)}, {"joined_dimension", attr::integer(0)}});
    for (const Value part : {rows, arrived})
      b_.state_shape(part, n_.sizes(owned), n_.layout(owned));
    return arrived;
  }

  Value to_owner(Value rows, int owned) {
    std::vector<Size> counts(num_places_, 0);
    counts[n_.split(owned, 0).owner] = b_.local_size(rows, 0);
    return all_to_all(rows, b_.vector(counts), owned);
  }

  // Leaves this device's rows of an expert, and their indices in its shard, as the op's operands.
  void from_owner(size_t expert) {
    const int owned = route_.owned[expert];
    const Rows rows = rows_of(expert);
    const Value is_owner = b_.equal(b_.shard_index(split_.axes), n_.split(owned, 0).owner);
    const Value sent = b_.cast(b_.op("LogicalAnd", {rows.homes, is_owner}), DataType::kInt64);
    n_.operands[owned] = all_to_all(reordered(n_.operands[owned], by_home(rows), owned),
                                    b_.reduce("Sum", sent, {1}, false), owned);
    Value& indices = n_.operands[route_.indices[expert]];
    indices =
        b_.with_trailing(b_.cast(rows.own, indices.type()), n_.rank(route_.indices[expert]) - 1);
  }

  // The kernel has this device's share of the rows.
  void run_kernel() {
    const Node* local = n_.run_kernel();
    if (Partitioning& all = n_.region().partitioning(); all.options.states_costs)
      all.local.work[local].bytes /= num_places_;
  }

  void partition() {
    run_kernel();
    for (size_t r = 0; r < n_.results.size(); ++r)
      n_.results[r] = to_owner(n_.results[r], route_.owned[r]);
  }

  void gather() {
    const int owned = route_.owned[0];
    const Rows rows = rows_of(0);
    const Value arrived =
        to_owner(b_.op("GatherV2", {n_.operands[0], rows.own, b_.integer(0)}), owned);
    const Value order = b_.op("InvertPermutation", {b_.cast(by_home(rows), DataType::kInt32)});
    n_.results = {reordered(arrived, order, owned)};
  }

  void stitch() {
    std::vector<Value> indices = {b_.integers({-1}, DataType::kInt64)};
    for (size_t e = 0; e < route_.owned.size(); ++e) indices.push_back(indices_of(e));
    const Size last(b_.reduce("Max", b_.concat(indices, 0), {0}, false));
    n_.define_new_size(n_.sizes(route_.batch)[0], b_.add(last, 1));
    for (size_t e = 0; e < route_.owned.size(); ++e) from_owner(e);
    run_kernel();
    // The shard's last rows may be ones that no index names.
    const Size missing = b_.subtract(n_.extent(route_.batch, 0), b_.local_size(n_.results[0], 0));
    n_.results[0] = b_.pad(n_.results[0], n_.rank(route_.batch), 0, 0, missing);
  }

  void scatter() {
    from_owner(0);
    for (const ShapeOperand& shape : n_.rule().shape_operands) {
      std::vector<Size> sizes = n_.elements(shape.operand);
      sizes[0] = n_.extent(route_.batch, 0);
      n_.set_elements(shape.operand, sizes);
    }
    run_kernel();
  }

  OpPartitioner& n_;
  LocalBuilder& b_ = n_.builder();
  Route route_ = route_of(n_.region().partitioning().facts, n_.node()).value();
  Split split_ = n_.split(route_.batch, 0);
  int num_places_ = n_.mesh().num_shards(split_.axes);
};

}  // namespace

void route_rows(OpPartitioner& n) { Router(n).run(); }

}  // namespace graphshard
