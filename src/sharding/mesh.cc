#include "sharding/mesh.h"

#include <bit>
#include <cctype>

#include "support/error.h"
#include "support/lists.h"
#include "support/text.h"

namespace graphshard {
namespace {

bool is_axis_name(std::string_view name) {
  const auto is_part = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !name.empty() && std::isalpha(static_cast<unsigned char>(name[0])) != 0 &&
         std::ranges::all_of(name, is_part);
}

}  // namespace

AxisList AxisList::of(const std::vector<int64_t>& axes) {
  AxisList list;
  for (const int64_t axis : axes) list.push_back(static_cast<int>(axis));
  return list;
}

int AxisList::size() const { return static_cast<int>(std::bit_width(packed_) + 3) / 4; }

AxisList AxisList::first(int count) const {
  AxisList list;
  list.packed_ = static_cast<uint32_t>(packed_ & ((uint64_t{1} << (4 * count)) - 1));
  return list;
}

AxisList AxisList::after(int count) const {
  AxisList list;
  list.packed_ = static_cast<uint32_t>(uint64_t{packed_} >> (4 * count));
  return list;
}

AxisList AxisList::among(uint32_t mask) const {
  AxisList list;
  for (int i = 0; i < size(); ++i) {
    if ((mask >> (*this)[i] & 1U) != 0) list.push_back((*this)[i]);
  }
  return list;
}

uint32_t AxisList::mask() const {
  uint32_t bits = 0;
  for (uint32_t rest = packed_; rest != 0; rest >>= 4U) bits |= 1U << ((rest & 15U) - 1);
  return bits;
}

AxisList AxisList::of_mask(uint32_t mask) {
  AxisList list;
  for (; mask != 0; mask &= mask - 1) list.push_back(std::countr_zero(mask));
  return list;
}

std::vector<int64_t> AxisList::to_vector() const {
  std::vector<int64_t> axes(size());
  for (int i = 0; i < size(); ++i) axes[i] = (*this)[i];
  return axes;
}

Mesh Mesh::parse(std::string_view text) {
  std::vector<Axis> axes;
  const std::vector<std::string_view> pieces = split(text, ',');
  for (const std::string_view piece : pieces) {
    const size_t equals = piece.find('=');
    const bool is_bare = equals == std::string_view::npos;
    const std::string_view name = is_bare ? "data" : trim(piece.substr(0, equals));
    const std::optional<int64_t> size =
        parse_integer(trim(is_bare ? piece : piece.substr(equals + 1)));
    if (!size || !is_axis_name(name) || (is_bare && pieces.size() > 1)) {
      fail_usage("the mesh '{}' cannot be read at '{}': write it as data=2,model=4", text, piece);
    }
    if (*size < 1) fail_usage("the mesh axis '{}' has size {}; it needs at least 1", name, *size);
    axes.push_back(
        {std::string(name), static_cast<int>(std::min<int64_t>(*size, kMostDevices + 1))});
  }
  return Mesh(std::move(axes));
}

Mesh Mesh::parse_with_time(std::string_view text) {
  const std::string ending = fmt::format(",{}=", kTimeAxisName);
  const size_t at = text.rfind(ending);
  if (at == std::string_view::npos) return parse(text);
  return parse(text.substr(0, at))
      .with_time_axis(parse(text.substr(at + ending.size())).num_devices());
}

Mesh::Mesh(std::vector<Axis> axes) : axes_(std::move(axes)), strides_(axes_.size()) {
  if (axes_.size() > AxisList::kMostAxes)
    fail_usage("a mesh has at most {} axes", AxisList::kMostAxes);
  for (int axis = static_cast<int>(axes_.size()) - 1; axis >= 0; --axis) {
    if (find_axis(axes_[axis].name) != axis)
      fail_usage("the mesh names '{}' twice", axes_[axis].name);
    strides_[axis] = num_devices_;
    num_devices_ *= axes_[axis].size;
    if (num_devices_ > kMostDevices) fail_usage("a mesh has at most {} devices", kMostDevices);
  }
}

Mesh Mesh::with_size(int axis, int size) const {
  std::vector<Axis> axes = without_time_axis().axes_;
  axes[axis].size = size;
  return Mesh(std::move(axes)).with_time_axis(num_shards(time_axis_));
}

Mesh Mesh::with_time_axis(int count) const {
  Mesh mesh = without_time_axis();
  if (count == 1) return mesh;
  if (mesh.axes_.size() == AxisList::kMostAxes)
    fail_usage("with micro-batches a mesh has at most {} axes", AxisList::kMostAxes - 1);
  mesh.time_axis_.push_back(static_cast<int>(mesh.axes_.size()));
  mesh.axes_.push_back({std::string(kTimeAxisName), count});
  mesh.strides_.push_back(num_devices_);
  return mesh;
}

Mesh Mesh::without_time_axis() const {
  return Mesh({axes_.begin(), axes_.end() - time_axis_.size()});
}

int Mesh::find_axis(std::string_view name) const {
  const auto found = std::ranges::find(axes_, name, &Axis::name);
  return found == axes_.end() ? -1 : static_cast<int>(found - axes_.begin());
}

AxisList Mesh::splitting_axes() const {
  AxisList list;
  for (int axis = 0; axis < std::ssize(axes_) - time_axis_.size(); ++axis) {
    if (axes_[axis].size > 1) list.push_back(axis);
  }
  return list;
}

int Mesh::num_shards(AxisList axes) const {
  int count = 1;
  for (; !axes.empty(); axes = axes.after(1)) count *= axes_[axes[0]].size;
  return count;
}

int Mesh::shard_of(int device, AxisList axes) const {
  int shard = 0;
  for (; !axes.empty(); axes = axes.after(1)) {
    shard = shard * axes_[axes[0]].size + coordinate(device, axes[0]);
  }
  return shard;
}

int Mesh::neighbour(int device, AxisList axes, int shard) const {
  for (int i = axes.size() - 1; i >= 0; --i) {
    const int axis = axes[i];
    device += (shard % axes_[axis].size - coordinate(device, axis)) * strides_[axis];
    shard /= axes_[axis].size;
  }
  return device;
}

std::string Mesh::to_string() const {
  const auto spell = [](const Axis& axis) { return fmt::format("{}={}", axis.name, axis.size); };
  return join(mapped(axes_, spell), ",");
}

std::string Mesh::names_of(AxisList axes) const {
  std::vector<std::string_view> names;
  for (; !axes.empty(); axes = axes.after(1)) names.push_back(axes_[axes[0]].name);
  return join(names, "+");
}

}  // namespace graphshard
