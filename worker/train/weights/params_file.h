#pragma once

// MXNet's .params format: a list of arrays, and then their names.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/files/input_file.h"
#include "common/tensor/safetensors.h"

namespace paceline {

// What Module's files have before the name of an array.
inline constexpr std::string_view kLearnedMark = "arg:";
inline constexpr std::string_view kStatisticMark = "aux:";

// Whether the file starts as one of these does. Throws Error if it cannot be read.
bool is_params_file(const std::filesystem::path& path);

// Gives `write` the bytes of a file of float32 arrays, as MXNet 1.x has them. `values_of(i)` gives
// the row-major values of `tensors[i]`, which need only last until its next call.
void stream_params(const std::vector<TensorHeader>& tensors,
                   const std::function<std::span<const float>(std::size_t index)>& values_of,
                   const std::function<void(std::span<const std::byte>)>& write);

// Reads every version of the format. The constructor checks each size against the file, and throws
// Error; also for arrays without names, over 100,000 arrays, or a name of over 4,096 bytes.
class ParamsReader {
 public:
  explicit ParamsReader(const std::filesystem::path& path);

  // Names are as in the file, with any "arg:" or "aux:". Types are spelled as in safetensors.
  const std::vector<TensorHeader>& tensors() const { return tensors_; }

  // The values of an F32, F64, F16 or BF16 array. A sparse one is filled out with zeros, so check
  // its shape first: the file's size does not bound that. Throws Error.
  std::vector<float> read_floats(std::string_view name) const;

  // Where some numbers lie in the file.
  struct Block {
    std::int32_t type = 0;  // MXNet's code
    std::uint64_t count = 0;
    std::uint64_t offset = 0;
  };
  struct Array {
    Shape shape;
    Block values;
    // None if it is dense. Row-sparse: the rows that are stored. CSR: where each row starts among
    // the values, and their columns.
    std::vector<Block> indices;
  };

 private:
  InputFile file_;
  std::vector<TensorHeader> tensors_;
  std::map<std::string, Array, std::less<>> arrays_;
};

}  // namespace paceline
