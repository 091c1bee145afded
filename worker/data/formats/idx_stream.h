#pragma once

// The IDX format of MNIST: two zero bytes, an element type, a count of axes, their sizes as
// big-endian 32-bit numbers, and then the elements in row-major order.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "common/files/input_file.h"
#include "common/tensor/tensor_layout.h"
#include "worker/data/formats/gzip_stream.h"

namespace paceline {

// Whether a file that starts so is IDX.
bool starts_like_idx(std::span<const std::uint8_t> start);

// Reads one IDX file, plain or gzip. Every failure is an Error that names the file.
class IdxStream {
 public:
  static constexpr std::uint8_t kUnsignedByte = 0x08;

  // Reads the header, and checks that the file can hold what it states. Elements are integers.
  // `file` must last as long as this is read.
  explicit IdxStream(const InputFile& file);

  std::uint8_t type() const { return type_; }
  int element_bytes() const;
  const Shape& shape() const { return shape_; }
  bool compressed() const { return gzip_.has_value(); }
  std::uint64_t header_bytes() const { return 4 + 4 * shape_.size(); }

  // All the elements, as stored. Call it once.
  std::vector<std::uint8_t> read_elements();

 private:
  std::size_t read_some(std::span<std::uint8_t> to);

  const InputFile& file_;
  std::filesystem::path path_;
  std::optional<GzipStream> gzip_;
  std::uint64_t position_ = 0;  // in a plain file
  std::uint8_t type_ = 0;
  Shape shape_;
  std::uint64_t data_bytes_ = 0;
};

}  // namespace paceline
