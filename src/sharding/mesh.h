#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace graphshard {

// Some of a mesh's axes, major to minor.
class AxisList {
 public:
  static constexpr int kMostAxes = 8;

  AxisList() = default;
  static AxisList of(const std::vector<int64_t>& axes);

  bool empty() const { return packed_ == 0; }
  int size() const;
  int operator[](int i) const { return static_cast<int>(packed_ >> (4 * i) & 15U) - 1; }
  void push_back(int axis) { packed_ |= static_cast<uint32_t>(axis + 1) << (4 * size()); }
  AxisList first(int count) const;
  AxisList after(int count) const;
  // Those whose bits are in `mask`, in this order.
  AxisList among(uint32_t mask) const;
  bool starts_with(AxisList prefix) const { return first(prefix.size()) == prefix; }
  // A bit for each axis.
  uint32_t mask() const;
  static AxisList of_mask(uint32_t mask);
  std::vector<int64_t> to_vector() const;

  bool operator==(const AxisList&) const = default;
  uint32_t key() const { return packed_; }

 private:
  uint32_t packed_ = 0;  // Four bits each, counted from 1.
};

// Devices in a grid with named axes, numbered in row-major order.
class Mesh {
 public:
  struct Axis {
    std::string name;
    int size;
  };
  static constexpr int kMostDevices = 16384;

  // No user's axis can have this name.
  static constexpr std::string_view kTimeAxisName = "micro-batch";

  // "data=2,model=4"; a bare "4" means "data=4".
  static Mesh parse(std::string_view text);
  // The same for a program's text, in which the last axis may be that of time.
  static Mesh parse_with_time(std::string_view text);
  explicit Mesh(std::vector<Axis> axes);

  Mesh with_size(int axis, int size) const;
  // With a last axis whose places are micro-batches, unless `count` is 1. Each device is at all of
  // them in turn, so it adds no devices. A number past the last device's means a later turn.
  Mesh with_time_axis(int count) const;
  Mesh without_time_axis() const;
  // Empty if there is none.
  AxisList time_axis() const { return time_axis_; }

  const std::vector<Axis>& axes() const { return axes_; }
  // -1 if there is none.
  int find_axis(std::string_view name) const;
  // Those of more than one device.
  AxisList splitting_axes() const;
  int num_devices() const { return num_devices_; }
  // Into how many shards these axes split a dimension.
  int num_shards(AxisList axes) const;

  int coordinate(int device, int axis) const { return device / strides_[axis] % axes_[axis].size; }
  // Which of those shards a device holds.
  int shard_of(int device, AxisList axes) const;
  // The device that holds `shard`, and on all other axes stands where `device` does.
  int neighbour(int device, AxisList axes, int shard) const;

  std::string to_string() const;
  // "data+model".
  std::string names_of(AxisList axes) const;

 private:
  std::vector<Axis> axes_;
  std::vector<int> strides_;
  int num_devices_ = 1;
  AxisList time_axis_;
};

// The devices at one place along some axes. With no axes, it is all devices.
struct DeviceSet {
  AxisList axes = {};
  int place = 0;

  bool operator==(const DeviceSet&) const = default;
  bool includes(DeviceSet other) const { return axes.empty() || *this == other; }
  bool contains(const Mesh& mesh, int device) const { return mesh.shard_of(device, axes) == place; }
};

}  // namespace graphshard
