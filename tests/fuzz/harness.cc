// libFuzzer's entry points. $GRAPHSHARD_FUZZ names the target.
#include "harness.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <protozero/exception.hpp>

#include "ir/text_scanner.h"
#include "support/error.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace graphshard {
namespace {

using FuzzTarget = void (*)(std::string_view);

// Errors quote it, and libFuzzer learns to write any words that the code looks for.
std::string_view current_input;

bool calls_itself_internal(std::string_view text) {
  return text.find("internal error") != std::string_view::npos;
}

FuzzTarget target_from_environment() {
  const std::map<std::string_view, FuzzTarget> targets = {
      {"wire", fuzz_wire},       {"text", fuzz_text_form},      {"meshes", fuzz_meshes},
      {"layouts", fuzz_layouts}, {"ops", fuzz_op_descriptions},
  };
  const char* name = std::getenv("GRAPHSHARD_FUZZ");
  const auto found = targets.find(name == nullptr ? "" : name);
  require(found != targets.end(), "GRAPHSHARD_FUZZ names a target");
  return found->second;
}

FuzzTarget chosen_target() {
  static const FuzzTarget kTarget = target_from_environment();
  return kTarget;
}

}  // namespace

std::string mutate_bytes(std::string_view bytes) {
  constexpr size_t kMostAdded = 32;
  std::string changed(bytes);
  changed.resize(bytes.size() + kMostAdded);
  changed.resize(
      LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(changed.data()), bytes.size(), changed.size()));
  return changed;
}

void require(bool holds, std::string_view what) {
  if (holds) return;
  fmt::print(stderr, "FAULT: expected that {}\n", what);
  std::abort();
}

void require_same(std::string_view want, std::string_view got, std::string_view what) {
  constexpr size_t kAround = 60;
  if (want == got) return;
  const size_t same =
      std::mismatch(want.begin(), want.end(), got.begin(), got.end()).first - want.begin();
  const auto shown = [&](std::string_view text) {
    return print_quoted(text.substr(same - std::min(same, kAround), 2 * kAround));
  };
  require(false, fmt::format("{}\nwant: {}\n got: {}", what, shown(want), shown(got)));
}

bool accepts(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(!calls_itself_internal(message) || calls_itself_internal(current_input),
            fmt::format("this is no internal error: {}", message));
  } catch (const protozero::exception&) {
    // Messages are decoded on demand, so `guard_errors` is what words this one.
  }
  return false;
}

std::string as_file(std::string_view bytes) {
  static const int kFile = memfd_create("input", 0);
  require(
      ftruncate(kFile, 0) == 0 && pwrite(kFile, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
      "a file can be written");
  return fmt::format("/proc/self/fd/{}", kFile);
}

std::pair<std::string_view, std::string_view> split_first_line(std::string_view text) {
  const size_t end = text.find('\n');
  return {text.substr(0, end), end == std::string_view::npos ? "" : text.substr(end + 1)};
}

}  // namespace graphshard

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace graphshard;
  current_input = {reinterpret_cast<const char*>(data), size};
  chosen_target()(current_input);
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  using namespace graphshard;
  if (chosen_target() != fuzz_wire) return LLVMFuzzerMutate(data, size, max_size);
  std::minstd_rand random(seed);
  const std::string changed = mutate_message({reinterpret_cast<char*>(data), size}, random);
  return changed.copy(reinterpret_cast<char*>(data), max_size);
}
