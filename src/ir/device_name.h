#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace graphshard {

// "/job:worker/replica:0/task:1/device:GPU:0". Any part may be left open: empty, or -1.
struct DeviceName {
  std::string job = {};
  int replica = -1;
  int task = -1;
  std::string type = {};
  int id = -1;

  // Also reads the older "/gpu:0", and `*` for an open part. None if `text` is malformed.
  static std::optional<DeviceName> parse(std::string_view text);
  std::string to_string() const;

  // Whether no part that both state differs.
  bool is_compatible(const DeviceName& other) const;
  // The same for the job, the replica and the task alone.
  bool may_share_process(const DeviceName& other) const;
  // This name, with each part that `other` states taken from there.
  DeviceName overridden_by(const DeviceName& other) const;

  bool operator==(const DeviceName&) const = default;
};

}  // namespace graphshard
