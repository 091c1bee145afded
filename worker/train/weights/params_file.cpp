#include "worker/train/weights/params_file.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "common/base/error.h"
#include "common/tensor/dtype.h"

namespace paceline {
namespace {

static_assert(std::endian::native == std::endian::little);

using Array = ParamsReader::Array;
using Block = ParamsReader::Block;

constexpr std::uint64_t kListMagic = 0x112;
// An array of version 0 starts with its number of axes instead.
constexpr std::uint32_t kVersion1 = 0xF993FAC8;
constexpr std::uint32_t kVersion2 = 0xF993FAC9;  // adds sparse storage
constexpr std::uint32_t kVersion3 = 0xF993FACA;  // NumPy's shapes: no axes is a scalar
constexpr std::uint64_t kMostArrays = 100'000;
constexpr std::uint64_t kLongestArrayName = 4096;
constexpr std::uint32_t kMostAxes = 32;
constexpr std::int32_t kCpu = 1;

struct Type {
  const char* name;
  std::uint64_t bytes;
};
// By MXNet's code.
constexpr std::array<Type, 13> kTypes{{{"F32", 4},
                                       {"F64", 8},
                                       {"F16", 2},
                                       {"U8", 1},
                                       {"I32", 4},
                                       {"I8", 1},
                                       {"I64", 8},
                                       {"BOOL", 1},
                                       {"I16", 2},
                                       {"U16", 2},
                                       {"U32", 4},
                                       {"U64", 8},
                                       {"BF16", 2}}};
constexpr std::int32_t kFloat32 = 0;
constexpr std::int32_t kFloat64 = 1;
constexpr std::int32_t kFloat16 = 2;
constexpr std::int32_t kInt32 = 4;
constexpr std::int32_t kInt64 = 6;
constexpr std::int32_t kBFloat16 = 12;

class Parser {
 public:
  explicit Parser(const InputFile& file) : file_(&file) {}

  template <typename Number>
  Number number() {
    Number value{};
    file_->read(skip(sizeof(value)), std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  std::string name() {
    const auto length = number<std::uint64_t>();
    if (length > kLongestArrayName) {
      fail("a name claims {} bytes; the limit is {}", length, kLongestArrayName);
    }
    const std::uint64_t offset = skip(length);
    std::string text(length, '\0');
    file_->read(offset, std::as_writable_bytes(std::span(text)));
    return text;
  }

  Array array() {
    const auto first = number<std::uint32_t>();
    const bool has_storage = first == kVersion2 || first == kVersion3;
    const auto storage = has_storage ? number<std::int32_t>() : 0;
    // MXNet's mark of an array that holds nothing.
    constexpr std::int32_t kUndefined = -1;
    if (storage < kUndefined || storage > 2) fail("an array has unknown storage {}", storage);
    const Shape stored = storage > 0 ? sides<std::int64_t>(number<std::uint32_t>()) : Shape();
    const bool original = !has_storage && first != kVersion1;
    const std::uint32_t axes = original ? first : number<std::uint32_t>();
    if (axes == std::numeric_limits<std::uint32_t>::max() || (axes == 0 && first != kVersion3)) {
      return {.shape = {0}};
    }
    Array array{.shape = original ? sides<std::uint32_t>(axes) : sides<std::int64_t>(axes)};
    number<std::uint64_t>();  // the device that it was on
    array.values = {type(), element_count(storage > 0 ? stored : array.shape)};
    // The code of a sparse storage is also its number of index arrays.
    for (int i = 0; i < storage; ++i) {
      array.indices.push_back(
          {type(), element_count(sides<std::int64_t>(number<std::uint32_t>()))});
    }
    locate(array.values);
    for (Block& block : array.indices) locate(block);
    return array;
  }

  std::uint64_t left() const { return file_->size() - offset_; }

 private:
  // Returns where the bytes start.
  std::uint64_t skip(std::uint64_t bytes) {
    if (bytes > left()) fail("it is cut short");
    return std::exchange(offset_, offset_ + bytes);
  }

  template <typename Side>
  Shape sides(std::uint32_t axes) {
    if (axes > kMostAxes) fail("an array claims {} axes", axes);
    std::vector<Side> stated(axes);
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(stated));
    file_->read(skip(bytes.size()), bytes);
    Shape shape;
    for (const Side side : stated) {
      if (std::cmp_less(side, 0)) fail("an array has a side of {}", side);
      shape.push_back(side);
    }
    return shape;
  }

  std::int32_t type() {
    const auto code = number<std::int32_t>();
    if (code < 0 || code >= std::ssize(kTypes)) fail("an array has unknown type {}", code);
    return code;
  }

  void locate(Block& block) {
    block.offset = skip(element_count({block.count, kTypes.at(block.type).bytes}));
  }

  const InputFile* file_;
  std::uint64_t offset_ = 0;
};

template <typename Stored, typename Wanted = Stored>
std::vector<Wanted> read_block(const InputFile& file, const Block& block) {
  std::vector<Stored> stored(block.count);
  file.read(block.offset, std::as_writable_bytes(std::span(stored)));
  if constexpr (std::is_same_v<Stored, Wanted>) {
    return stored;
  } else {
    return {stored.begin(), stored.end()};
  }
}

std::vector<float> read_values(const InputFile& file, const Block& block) {
  if (block.type == kFloat32) return read_block<float>(file, block);
  if (block.type == kFloat64) return read_block<double, float>(file, block);
  if (block.type != kFloat16 && block.type != kBFloat16) {
    fail("it has type {}; F32, F64, F16 or BF16 is needed", kTypes.at(block.type).name);
  }
  std::vector<float> values(block.count);
  widen(read_block<std::uint16_t>(file, block).data(),
        block.type == kFloat16 ? DType::kFloat16 : DType::kBFloat16, values);
  return values;
}

std::vector<std::uint64_t> read_indices(const InputFile& file, const Block& block,
                                        std::uint64_t limit) {
  if (block.type != kInt32 && block.type != kInt64) fail("its indices are not whole numbers");
  auto indices = block.type == kInt32 ? read_block<std::uint32_t, std::uint64_t>(file, block)
                                      : read_block<std::uint64_t>(file, block);
  for (const std::uint64_t index : indices) {
    if (index >= limit) fail("its index {} is out of range", index);
  }
  return indices;
}

std::vector<float> fill_out(const InputFile& file, const Array& array,
                            const std::vector<float>& stored) {
  std::vector<float> dense(element_count(array.shape));
  if (dense.empty() || stored.empty()) return dense;
  const std::uint64_t rows = array.shape.empty() ? 1 : array.shape.front();
  const std::uint64_t width = dense.size() / rows;
  if (array.indices.size() == 1) {
    const auto present = read_indices(file, array.indices[0], rows);
    if (element_count({present.size(), width}) != stored.size()) fail("its rows do not add up");
    for (std::size_t i = 0; i < present.size(); ++i) {
      std::copy_n(&stored[i * width], width, &dense[present[i] * width]);
    }
    return dense;
  }
  const auto starts = read_indices(file, array.indices[0], stored.size() + 1);
  const auto columns = read_indices(file, array.indices[1], width);
  if (starts.size() != rows + 1 || columns.size() != stored.size() ||
      !std::is_sorted(starts.begin(), starts.end())) {
    fail("its rows do not add up");
  }
  for (std::uint64_t row = 0; row < rows; ++row) {
    for (auto i = starts[row]; i < starts[row + 1]; ++i)
      dense[row * width + columns[i]] = stored[i];
  }
  return dense;
}

template <typename... Numbers>
void append(std::string& bytes, Numbers... numbers) {
  (bytes.append(reinterpret_cast<const char*>(&numbers), sizeof(numbers)), ...);
}

}  // namespace

bool is_params_file(const std::filesystem::path& path) {
  std::array<std::uint64_t, 2> start{};
  const std::size_t count = InputFile(path).read_some(0, std::as_writable_bytes(std::span(start)));
  // A safetensors header can be 0x112 bytes long, but then a brace follows.
  return count >= sizeof(kListMagic) && start[0] == kListMagic && start[1] == 0;
}

void stream_params(const std::vector<TensorHeader>& tensors,
                   const std::function<std::span<const float>(std::size_t index)>& values_of,
                   const std::function<void(std::span<const std::byte>)>& write) {
  std::string bytes;
  append(bytes, kListMagic, std::uint64_t{0}, std::uint64_t{tensors.size()});
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    // In this version, no axes would mean no values.
    const Shape shape = tensors[index].shape.empty() ? Shape{1} : tensors[index].shape;
    append(bytes, kVersion2, std::int32_t{0}, static_cast<std::uint32_t>(shape.size()));
    for (const std::uint64_t side : shape) append(bytes, side);
    append(bytes, kCpu, std::int32_t{0}, kFloat32);
    write(std::as_bytes(std::span(bytes)));
    bytes.clear();
    const std::span<const float> values = values_of(index);
    invariant(values.size() == element_count(shape), "an array does not fit its shape");
    write(std::as_bytes(values));
  }
  append(bytes, std::uint64_t{tensors.size()});
  for (const TensorHeader& tensor : tensors) {
    append(bytes, std::uint64_t{tensor.name.size()});
    bytes += tensor.name;
  }
  write(std::as_bytes(std::span(bytes)));
}

ParamsReader::ParamsReader(const std::filesystem::path& path) : file_(path) {
  try {
    Parser parser(file_);
    if (parser.number<std::uint64_t>() != kListMagic) fail("it does not start as one");
    parser.number<std::uint64_t>();
    const auto count = parser.number<std::uint64_t>();
    if (count > kMostArrays) fail("it claims {} arrays; the limit is {}", count, kMostArrays);
    std::vector<Array> arrays;
    while (arrays.size() < count) arrays.push_back(parser.array());
    if (const auto names = parser.number<std::uint64_t>(); names != count) {
      fail("it has {} names for {} arrays", names, count);
    }
    for (Array& array : arrays) {
      const std::string name = parser.name();
      tensors_.push_back({name, kTypes.at(array.values.type).name, array.shape});
      if (!arrays_.emplace(name, std::move(array)).second) fail("it has '{}' twice", name);
    }
    if (parser.left() > 0) fail("{} bytes follow its last name", parser.left());
  } catch (const Error& error) {
    fail("cannot read {} as an MXNet .params file: {}", path.native(), error.what());
  }
}

std::vector<float> ParamsReader::read_floats(std::string_view name) const {
  const auto found = arrays_.find(name);
  if (found == arrays_.end()) fail("{} has no array '{}'", file_.path().native(), name);
  try {
    const Array& array = found->second;
    std::vector<float> values = read_values(file_, array.values);
    if (array.indices.empty()) return values;
    return fill_out(file_, array, values);
  } catch (const Error& error) {
    fail("cannot read '{}' in {}: {}", name, file_.path().native(), error.what());
  }
}

}  // namespace paceline
