#include <nlohmann/json.hpp>
#include <set>

#include "emit/target.h"
#include "support/encoding.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace graphshard {
namespace {

// A job lists its addresses, or maps task numbers to them.
std::set<int64_t> task_numbers(const nlohmann::json& addresses, const std::string& path,
                               std::string_view job) {
  std::set<int64_t> numbers;
  for (const auto& entry : addresses.items()) {
    const int64_t number = parse_integer(entry.key()).value_or(-1);
    if (number < 0 || number > INT32_MAX || !entry.value().is_string())
      fail("{}: the job '{}' must be a list of \"host:port\" addresses", path, job);
    numbers.insert(number);
  }
  return numbers;
}

}  // namespace

std::vector<std::string> read_cluster_tasks(const std::string& path) {
  Arena arena;
  nlohmann::json file;
  try {
    file = nlohmann::json::parse(decode_text(map_file(path, arena)));
  } catch (const nlohmann::json::exception& error) {
    fail("{} is not JSON: {}", path, printable(error.what()));
  }
  const nlohmann::json& jobs = file.contains("cluster") ? file["cluster"] : file;
  std::vector<std::string> tasks;
  for (const char* job : {"chief", "worker"}) {
    if (!jobs.contains(job)) continue;
    for (const int64_t number : task_numbers(jobs[job], path, job))
      tasks.push_back(fmt::format("/job:{}/task:{}", job, number));
  }
  if (tasks.empty()) {
    fail(R"({} names no chief or worker: write {{"cluster": {{"worker": ["host:port", ...]}}}})",
         path);
  }
  return tasks;
}

}  // namespace graphshard
