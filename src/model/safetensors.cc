#include "model/safetensors.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "model/file_format.h"
#include "support/encoding.h"
#include "support/error.h"
#include "support/files.h"
#include "support/interrupts.h"
#include "support/lists.h"
#include "support/text.h"

namespace graphshard {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view kFileEnding = ".safetensors";
constexpr std::string_view kWeightMapEnding = ".safetensors.index.json";
constexpr uint64_t kPieceBytes = 16 << 20;

DataType type_named(std::string_view name) {
  using enum DataType;
  static const std::map<std::string_view, DataType> kTypes = {
      {"BOOL", kBool},     {"U8", kUint8},  {"I8", kInt8},    {"U16", kUint16},   {"I16", kInt16},
      {"U32", kUint32},    {"I32", kInt32}, {"U64", kUint64}, {"I64", kInt64},    {"F16", kHalf},
      {"BF16", kBfloat16}, {"F32", kFloat}, {"F64", kDouble}, {"C64", kComplex64}};
  return value_or(kTypes, name, kInvalid);
}

// The indexes in a folder, or else its files of tensors.
std::vector<fs::path> weights_in(const fs::path& folder) {
  for (const std::string_view ending : {kWeightMapEnding, kFileEnding}) {
    const std::set<fs::path> all(fs::directory_iterator(folder), fs::directory_iterator{});
    std::vector<fs::path> found =
        filtered(all, [&](const fs::path& file) { return file.string().ends_with(ending); });
    if (!found.empty()) return found;
  }
  return {};
}

StoredWeights read_file(const fs::path& file) {
  constexpr uint64_t kLongestHeader = 100 << 20;
  if (!fs::is_regular_file(file)) fail("{}: there is no such file", file.string());
  if (is_git_lfs_pointer(file))
    fail("{} is a Git LFS pointer; fetch it with `git lfs pull`", file.string());
  const uint64_t size = fs::file_size(file);
  uint64_t length = UINT64_MAX;
  if (size >= sizeof length)
    std::memcpy(&length, read_part(file, 0, sizeof length).data(), sizeof length);
  if (length > kLongestHeader || sizeof length + length > size)
    fail("{} is cut short, or no safetensors file", file.string());
  const uint64_t start = sizeof length + length;
  StoredWeights weights;
  const auto header = nlohmann::json::parse(read_part(file, sizeof length, length));
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
    StoredWeight weight{file, entry.at("dtype"), DataType::kInvalid, entry.at("shape"),
                        start + begin};
    weight.type = type_named(weight.type_name);
    if (end > size - start) fail("{} is cut short: it lacks bytes of '{}'", file.string(), name);
    const auto elements = static_cast<long double>(StaticShape::of(weight.sizes).num_elements());
    if (begin > end || elements < 0 ||
        (weight.type != DataType::kInvalid &&
         elements * byte_size(weight.type) != static_cast<long double>(end - begin)))
      fail("{} is damaged: the bytes of '{}' do not fit its shape", file.string(), name);
    weights.emplace(name, std::move(weight));
  }
  return weights;
}

StoredWeights read_weight_map(const fs::path& index) {
  std::map<std::string, StoredWeights> files;
  StoredWeights weights;
  const auto names = nlohmann::json::parse(read_text_file(index))
                         .at("weight_map")
                         .get<std::map<std::string, std::string>>();
  for (const auto& [name, file] : names) {
    if (file != fs::path(file).filename())
      fail("{} names {}, which is not beside it", index.string(), file);
    if (!files.contains(file)) files[file] = read_file(index.parent_path() / file);
    const auto found = files[file].find(name);
    if (found == files[file].end())
      fail("{} lacks '{}', though {} says that it has it", file, name, index.string());
    weights.insert(*found);
  }
  return weights;
}

template <typename Number>
Number load(const char* bytes) {
  Number number;
  std::memcpy(&number, bytes, sizeof number);
  return number;
}

// A sign, 5 bits of exponent and 10 of fraction. Not every compiler has such a type.
double from_half(uint16_t bits) {
  const int exponent = bits >> 10U & 31U;
  const int fraction = bits & 1023U;
  const double size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                      : exponent == 0 ? std::ldexp(fraction, -24)
                                      : std::ldexp(fraction + 1024, exponent - 25);
  return bits >> 15U != 0 ? -size : size;
}

uint16_t to_half(double real) {
  constexpr double kInfinite = 0x7C00;
  if (std::isnan(real)) return 0x7E00;
  const int exponent = std::clamp(std::ilogb(real), -14, 16);
  const double steps = std::nearbyint(std::ldexp(std::abs(real), 10 - exponent));
  return static_cast<uint16_t>(std::min((exponent + 14) * 1024 + steps, kInfinite) +
                               (std::signbit(real) ? 0x8000 : 0));
}

double load_real(const char* bytes, DataType type) {
  if (type == DataType::kBfloat16)
    return std::bit_cast<float>(uint32_t{load<uint16_t>(bytes)} << 16U);
  if (type == DataType::kHalf) return from_half(load<uint16_t>(bytes));
  return type == DataType::kFloat ? load<float>(bytes) : load<double>(bytes);
}

// To the nearest, and from halfway to the even one.
uint16_t to_bfloat16(float real) {
  const auto bits = std::bit_cast<uint32_t>(real);
  return std::isnan(real) ? 0x7FC0
                          : static_cast<uint16_t>((bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U);
}

std::string converted(std::string bytes, DataType from, DataType to) {
  if (from == to) return bytes;
  const size_t step = byte_size(from);
  const auto convert_by = [&](auto make) {
    const size_t size = sizeof make(0.0);
    std::string made(bytes.size() / step * size, '\0');
    for (size_t i = 0; i * step < bytes.size(); ++i) {
      const auto number = make(load_real(&bytes[i * step], from));
      std::memcpy(&made[i * size], &number, size);
    }
    return made;
  };
  if (to == DataType::kFloat)
    return convert_by([](double real) { return static_cast<float>(real); });
  if (to == DataType::kHalf) return convert_by(to_half);
  if (to == DataType::kDouble) return convert_by([](double real) { return real; });
  return convert_by([](double real) { return to_bfloat16(static_cast<float>(real)); });
}

class WeightReader {
 public:
  explicit WeightReader(const StoredWeight& weight) : weight_(weight) {
    file_.rdbuf()->pubsetbuf(nullptr, 0);
    file_.open(weight.file, std::ios::binary);
  }

  // By elements.
  std::string read(uint64_t first, uint64_t count) {
    std::string bytes(count * size_, '\0');
    file_.seekg(static_cast<std::streamoff>(weight_.offset + first * size_));
    if (!file_.read(bytes.data(), std::ssize(bytes))) fail("cannot read {}", weight_.file.string());
    return bytes;
  }

  // Some columns of a matrix, as rows.
  std::string read_columns(uint64_t first, uint64_t count) {
    const uint64_t rows = weight_.sizes[0];
    std::string bytes(count * rows * size_, '\0');
    // A few rows at a time, so that what is written for each column lies together.
    constexpr uint64_t kBand = 32;
    for (uint64_t top = 0; top < rows; top += kBand) {
      std::vector<std::string> band;
      for (uint64_t row = top; row < std::min(top + kBand, rows); ++row)
        band.push_back(read(row * weight_.sizes[1] + first, count));
      for (uint64_t column = 0; column < count; ++column) {
        for (size_t i = 0; i < band.size(); ++i)
          std::memcpy(&bytes[(column * rows + top + i) * size_], &band[i][column * size_], size_);
      }
    }
    return bytes;
  }

 private:
  const StoredWeight& weight_;
  uint64_t size_ = byte_size(weight_.type);
  std::ifstream file_;
};

}  // namespace

bool is_safetensors(const fs::path& path) {
  if (path.empty() || fs::exists(path.string() + ".index")) return false;
  if (!fs::is_directory(path))
    return path.string().ends_with(kFileEnding) || path.string().ends_with(kWeightMapEnding);
  const auto is_index = [](const fs::directory_entry& file) {
    return file.path().extension() == ".index";
  };
  return !weights_in(path).empty() && std::none_of(fs::directory_iterator(path), {}, is_index) &&
         !fs::exists(path / "variables/variables.index");
}

StoredWeights read_safetensors(const fs::path& path) {
  if (fs::is_directory(path)) {
    const std::vector<fs::path> files = weights_in(path);
    if (files.size() != 1)
      fail("the folder {} holds several safetensors files and no single index: name one",
           path.string());
    return read_safetensors(files[0]);
  }
  if (!fs::exists(path)) fail("{}: there is no such file", path.string());
  try {
    return path.string().ends_with(kWeightMapEnding) ? read_weight_map(path) : read_file(path);
  } catch (const nlohmann::json::exception& error) {
    fail("{} or a file that it names is damaged: {}", path.string(), error.what());
  }
}

void stream_weight(const StoredWeight& weight, DataType type, bool is_transposed,
                   const std::function<void(std::string_view)>& take) {
  const uint64_t elements = StaticShape::of(weight.sizes).num_elements();
  if (elements == 0) return;
  const uint64_t unit = is_transposed ? weight.sizes[0] : 1;
  const uint64_t most = std::max<uint64_t>(
      1, kPieceBytes / (unit * std::max(byte_size(type), byte_size(weight.type))));
  WeightReader reader(weight);
  for (uint64_t first = 0; first < elements / unit; first += most) {
    stop_if_interrupted();
    const uint64_t count = std::min(most, elements / unit - first);
    take(converted(is_transposed ? reader.read_columns(first, count) : reader.read(first, count),
                   weight.type, type));
  }
}

}  // namespace graphshard
