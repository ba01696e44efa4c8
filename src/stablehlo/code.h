// StableHLO text, as it is written. One text serves many *lanes*: a lane is a device, or a device
// during one micro-batch. All shapes in the text are static.
#pragma once

#include <fmt/core.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/tensor.h"
#include "support/lists.h"

namespace graphshard {
class Node;
}

namespace graphshard::hlo {

using Shape = std::vector<int64_t>;
using Lanes = std::vector<int>;

// TensorFlow would raise an error here, if the run came this far.
struct Invalid {
  std::string message;
  const Node* node = nullptr;
};
// TensorFlow would run it, but XLA cannot.
struct Unsupported {
  std::string message;
  const Node* node = nullptr;
};
// Only lanes of one group can share the text that was being written.
struct Diverges {
  std::vector<Lanes> groups;
};

template <typename... Args>
[[noreturn]] void invalid(fmt::format_string<Args...> format, Args&&... args) {
  throw Invalid{fmt::format(format, std::forward<Args>(args)...)};
}

template <typename... Args>
[[noreturn]] void unsupported(fmt::format_string<Args...> format, Args&&... args) {
  throw Unsupported{fmt::format(format, std::forward<Args>(args)...)};
}

// One item for all lanes, or one for each. It may be empty.
template <typename Item>
class ByLane {
 public:
  ByLane() = default;
  explicit ByLane(std::vector<Item> items)
      : items_(std::make_shared<const std::vector<Item>>(std::move(items))) {}

  // Only `lanes` are asked.
  static ByLane of(const Lanes& lanes, const std::function<Item(int)>& make) {
    std::vector<Item> items(lanes.back() + 1);
    bool is_uniform = true;
    for (const int lane : lanes) is_uniform &= (items[lane] = make(lane)) == items[lanes[0]];
    return is_uniform ? ByLane({std::move(items[lanes[0]])}) : ByLane(std::move(items));
  }

  explicit operator bool() const { return items_ != nullptr; }
  bool is_uniform() const { return items_ && items_->size() == 1; }
  const Item& at(int lane) const { return items_->at(is_uniform() ? 0 : lane); }
  bool operator==(const ByLane& other) const {
    return items_ == other.items_ || (items_ && other.items_ && *items_ == *other.items_);
  }

  // Raises Diverges unless the lanes agree.
  const Item& of_all(const Lanes& lanes) const {
    if (is_uniform()) return at(0);
    std::map<Item, Lanes> groups;
    for (const int lane : lanes) groups[at(lane)].push_back(lane);
    if (groups.size() == 1) return at(lanes[0]);
    Diverges parting;
    for (auto& [item, group] : groups) parting.groups.push_back(std::move(group));
    throw std::move(parting);
  }

 private:
  std::shared_ptr<const std::vector<Item>> items_;
};

// An element that is known before the run: an integer, or the bits of a double.
using Element = std::optional<int64_t>;
using Literal = std::vector<Element>;

class Code;
struct HeldPart;

struct Tensor {
  Tensor() = default;
  // A number takes the type of the operand beside it.
  Tensor(double value) : number(value) {}  // NOLINT(google-explicit-constructor)

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t size() const;
  // Counts a negative dimension from the end.
  int axis(int64_t dimension) const;
  int64_t dim(int64_t dimension) const { return shape[axis(dimension)]; }
  const Shape& shape_at(int lane) const { return unpadded ? unpadded.at(lane) : shape; }

  Code* code = nullptr;
  uint32_t id = 0;
  DataType type = DataType::kInvalid;
  Shape shape;
  ByLane<Literal> known;
  // Where the lanes' shapes differ, each one's elements lie at the start of `shape`.
  ByLane<Shape> unpadded;
  // Of an input that comes in shards.
  std::shared_ptr<const HeldPart> held;
  double number = 0;
};

using Tensors = std::vector<Tensor>;

// What a device has of a tensor without any collective.
struct HeldPart {
  Tensor part;
  ByLane<Shape> begin;
};

struct Statement {
  std::vector<uint32_t> defines;
  std::vector<uint32_t> uses;
  std::string text;
};
using Block = std::vector<Statement>;

// A finished block, without the statements that its results do not need.
struct Region {
  std::string text;
  std::vector<uint32_t> uses;
};

bool is_supported(DataType type);
std::string shape_text(const Shape& shape);
// "tensor<2x3xf32>".
std::string type_text(const Tensor& tensor);
// "array<i64: 2, 3>".
std::string array_text(const Shape& numbers);
// "2, 3".
std::string list_text(const Shape& numbers);
// An attribute with a row for each pair, or for each group.
std::string matrix_text(const std::vector<Shape>& rows);

// A constant's elements as they lie in memory. One may stand for all.
std::string stored_bytes(TensorView tensor);

class Code {
 public:
  // Until it ends, statements go to `block`, and are for `lanes`.
  class Within {
   public:
    Within(Code& code, Block& block, const Lanes& lanes)
        : code_(code),
          block_(std::exchange(code.block_, &block)),
          lanes_(std::exchange(code.lanes_, &lanes)) {}
    Within(const Within&) = delete;
    Within& operator=(const Within&) = delete;
    ~Within() {
      code_.block_ = block_;
      code_.lanes_ = lanes_;
    }

   private:
    Code& code_;
    Block* block_;
    const Lanes* lanes_;
  };

  const Lanes& lanes() const { return *lanes_; }

  // A name that no statement defines yet, such as a region's argument.
  Tensor fresh(DataType type, Shape shape);
  // `op` is StableHLO's, unless it has a dialect of its own.
  void define(const Tensors& results, std::string_view op, const Tensors& operands,
              std::string_view attrs = {}, const std::vector<Region>& regions = {});
  Tensor add(std::string_view op, const Tensors& operands, DataType type, Shape shape,
             std::string_view attrs = {}, const std::vector<Region>& regions = {});
  static Region close(const Block& block, const Tensors& arguments, const Tensors& results,
                      std::string_view terminator = "stablehlo.return");
  // A region that maps scalars of these types to what `body` gives.
  Region lambda(const std::vector<DataType>& types,
                const std::function<Tensors(const Tensors&)>& body);

  Tensor constant(TensorView tensor);
  // All elements must be known.
  Tensor constant(const Literal& literal, DataType type, Shape shape);
  Tensor number(double value, DataType type);
  Tensor integer(int64_t value, DataType type = DataType::kInt32);
  Tensor integers(const Shape& values, DataType type = DataType::kInt32);

  // The lane that runs the code, as an int32 scalar.
  Tensor lane;

 private:
  Block* block_ = nullptr;
  const Lanes* lanes_ = nullptr;
  uint32_t next_id_ = 1;
};

}  // namespace graphshard::hlo
