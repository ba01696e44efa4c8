#include "support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "support/error.h"
#include "support/interrupts.h"

namespace graphshard {
namespace fs = std::filesystem;
namespace {

// No protobuf file is larger.
constexpr size_t kLargestFile = (size_t{1} << 31U) - 1;
// An interrupt is heeded after each.
constexpr size_t kChunkSize = 1 << 20;

[[noreturn]] void fail_on(std::string_view action, const fs::path& path) {
  fail("cannot {} {}: {}", action, path.string(), std::strerror(errno));
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int number() const { return number_; }
  // A network's file system may report a full disk only now.
  void finish_writing(const fs::path& path) {
    if (close(std::exchange(number_, -1)) != 0) fail_on("write", path);
  }

 private:
  int number_;
};

void check_size(size_t size) {
  if (size > kLargestFile) fail("the file is larger than 2 GiB");
}

template <typename Take>
void read_chunks(const Descriptor& file, const fs::path& path, Take take) {
  constexpr size_t kReadSize = 1 << 17;
  std::string chunk(kReadSize, '\0');
  while (const ssize_t count = read(file.number(), chunk.data(), chunk.size())) {
    if (count < 0) fail_on("read", path);
    take(std::string_view(chunk.data(), static_cast<size_t>(count)));
  }
}

std::string read_to_end(const Descriptor& file, const fs::path& path) {
  std::string bytes;
  read_chunks(file, path, [&](std::string_view chunk) {
    check_size(bytes.size() + chunk.size());
    bytes += chunk;
  });
  return bytes;
}

void write_all(const Descriptor& file, const fs::path& path, std::string_view bytes) {
  while (!bytes.empty()) {
    stop_if_interrupted();
    const ssize_t count = write(file.number(), bytes.data(), std::min(bytes.size(), kChunkSize));
    if (count < 0) fail_on("write", path);
    bytes.remove_prefix(static_cast<size_t>(count));
  }
}

fs::path without_trailing_slash(const fs::path& path) {
  return path.has_filename() ? path : path.parent_path();
}

}  // namespace

std::string_view map_file(const fs::path& path, Arena& owner) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  if (file.number() < 0 || fstat(file.number(), &status) != 0) fail_on("read", path);
  const auto size = static_cast<size_t>(status.st_size);
  check_size(size);
  void* start = S_ISREG(status.st_mode) && size > 0
                    ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0)
                    : MAP_FAILED;
  if (start == MAP_FAILED) return owner.adopt(read_to_end(file, path));
  owner.keep_alive(std::shared_ptr<void>(start, [size](void* bytes) { munmap(bytes, size); }));
  return {static_cast<const char*>(start), size};
}

void write_file(const fs::path& path, std::string_view bytes) {
  write_file(path, std::span(&bytes, 1));
}

void write_file(const fs::path& path, std::span<const std::string_view> pieces) {
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (file.number() < 0) fail_on("write", path);
  for (const std::string_view bytes : pieces) write_all(file, path, bytes);
  file.finish_writing(path);
}

void replace_file(const fs::path& path, std::string_view bytes) {
  StagedOutput output(path);
  write_file(output.path(), bytes);
  output.commit();
}

void copy_to_new_file(const fs::path& from, const fs::path& to) {
  // Opening a pipe would otherwise wait for a writer.
  const Descriptor source(open(from.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status {};
  if (source.number() < 0 || fstat(source.number(), &status) != 0) fail_on("read", from);
  if (!S_ISREG(status.st_mode)) fail("cannot copy {}: it is not a file", from.string());
  Descriptor copy(open(to.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, status.st_mode & 0666));
  if (copy.number() < 0) fail_on("write", to);
  read_chunks(source, from, [&](std::string_view chunk) { write_all(copy, to, chunk); });
  copy.finish_writing(to);
}

void link_or_copy(const fs::path& from, const fs::path& to) {
  std::error_code error;
  const fs::path source = fs::canonical(from, error);
  if (!error) fs::create_hard_link(source, to, error);
  if (error) copy_to_new_file(from, to);
}

bool is_within(const fs::path& path, const fs::path& folder) {
  const fs::path inner = without_trailing_slash(fs::weakly_canonical(fs::absolute(path)));
  const fs::path outer = without_trailing_slash(fs::weakly_canonical(fs::absolute(folder)));
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

StagedOutput::StagedOutput(const fs::path& destination)
    : destination_(without_trailing_slash(fs::absolute(destination))) {
  std::error_code error;
  fs::create_directories(destination_.parent_path(), error);
  std::string scratch = (destination_.parent_path() / ".graphshard-XXXXXX").string();
  hold_interrupts();
  if (mkdtemp(scratch.data()) == nullptr) {
    const int cause = errno;
    release_interrupts();
    errno = cause;
    fail_on("write", destination_);
  }
  scratch_ = scratch;
  staged_ = scratch_ / "new";
}

StagedOutput::~StagedOutput() {
  std::error_code ignored;
  fs::remove_all(scratch_, ignored);
  release_interrupts();
}

void StagedOutput::commit() {
  stop_if_interrupted();
  if (std::rename(staged_.c_str(), destination_.c_str()) == 0) return;
  // A folder cannot be renamed over, so the two trade places and the old one goes with the scratch.
  if (renameat2(AT_FDCWD, staged_.c_str(), AT_FDCWD, destination_.c_str(), RENAME_EXCHANGE) == 0) {
    return;
  }
  const fs::path old = scratch_ / "old";
  if (std::rename(destination_.c_str(), old.c_str()) != 0) fail_on("replace", destination_);
  if (std::rename(staged_.c_str(), destination_.c_str()) != 0) {
    if (std::rename(old.c_str(), destination_.c_str()) != 0) {
      scratch_.clear();  // It holds the only copy.
      fail("cannot replace {}; what was there is now in {}", destination_.string(), old.string());
    }
    fail_on("replace", destination_);
  }
}

}  // namespace graphshard
