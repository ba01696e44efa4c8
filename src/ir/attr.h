#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ir/tensor.h"
#include "ir/types.h"

namespace graphshard {

struct FunctionRef;

// A view of an AttrValue message, decoded on demand. An absent attr reads as 0, "" or no items.
class AttrValue {
 public:
  // The numbers are the message's fields.
  enum class Kind : uint8_t {
    kAbsent = 0,
    kList = 1,
    kString = 2,
    kInteger = 3,
    kReal = 4,
    kBool = 5,
    kType = 6,
    kShape = 7,
    kTensor = 8,
    kPlaceholder = 9,  // Stands for an attr of the enclosing function's caller.
    kFunction = 10,
  };

  AttrValue() = default;
  explicit AttrValue(std::string_view bytes) : bytes_(bytes) {}

  std::string_view bytes() const { return bytes_; }
  bool present() const { return !bytes_.empty(); }
  Kind kind() const {
    // Every field's tag is one byte.
    const unsigned number = bytes_.empty() ? 0 : static_cast<unsigned char>(bytes_[0]) >> 3U;
    return number <= static_cast<unsigned>(Kind::kFunction) ? static_cast<Kind>(number)
                                                            : Kind::kAbsent;
  }
  // Whether `functions` has any.
  bool holds_functions() const;

  std::string_view string() const;
  int64_t integer() const;
  float real() const;
  bool boolean() const;
  DataType type() const;
  StaticShape shape() const;  // Of unknown rank if absent.
  TensorView tensor() const;
  std::string_view placeholder() const;
  FunctionRef function() const;

  std::vector<std::string_view> strings() const;
  std::vector<int64_t> integers() const;
  std::vector<float> reals() const;
  std::vector<bool> booleans() const;
  std::vector<DataType> types() const;
  std::vector<StaticShape> shapes() const;
  std::vector<TensorView> tensors() const;
  // The functions of a list, or the one function of a plain attr.
  std::vector<FunctionRef> functions() const;

 private:
  std::string_view bytes_;
};

struct Attr {
  std::string_view key;
  AttrValue value;
};

struct FunctionRef {
  std::string_view name;
  std::vector<Attr> attrs = {};
};

// One entry of a map<string, AttrValue>.
Attr decode_attr_entry(std::string_view entry);

// A new AttrValue message, which a node copies when it is set.
struct EncodedAttr {
  std::string bytes;
  AttrValue view() const { return AttrValue(bytes); }
};

namespace attr {

EncodedAttr string(std::string_view value);
EncodedAttr integer(int64_t value);
EncodedAttr real(float value);
EncodedAttr boolean(bool value);
EncodedAttr type(DataType value);
EncodedAttr shape(const StaticShape& value);
EncodedAttr tensor(std::string_view tensor_proto);
EncodedAttr placeholder(std::string_view name);
EncodedAttr function(const FunctionRef& value);
EncodedAttr copy(AttrValue value);

EncodedAttr strings(const std::vector<std::string>& values);
EncodedAttr integers(const std::vector<int64_t>& values);
EncodedAttr reals(const std::vector<float>& values);
EncodedAttr booleans(const std::vector<bool>& values);
EncodedAttr types(const std::vector<DataType>& values);
EncodedAttr shapes(const std::vector<StaticShape>& values);
EncodedAttr tensors(const std::vector<std::string>& tensor_protos);
EncodedAttr functions(const std::vector<FunctionRef>& values);

}  // namespace attr
}  // namespace graphshard
