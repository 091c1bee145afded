#pragma once

// How values travel between workers and servers. A coded array is a whole number of 4-byte words,
// padded with zeros, and is held as floats that mean nothing by themselves. Results depend neither
// on the instruction set nor on how an array is cut into pieces.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/tensor/dtype.h"

namespace paceline {

// The first three have the numbers of DType. The last two are those of block_codec.h.
enum class Coding : std::uint8_t { kFloat32, kFloat16, kBFloat16, kTwoBit, kInt8, kInt4 };

constexpr Coding coding_of(DType type) { return static_cast<Coding>(type); }

// "float32", "float16", "bfloat16", "2bit", "int8" or "int4".
std::string_view name_of(Coding coding);

// For local steps: any of those but "2bit". Throws UsageError for another name.
Coding parse_wire_type(std::string_view name);
std::vector<std::string> wire_type_names();

constexpr bool has_blocks(Coding coding) {
  return coding == Coding::kInt8 || coding == Coding::kInt4;
}

inline constexpr std::uint64_t kBlockElements = 128;  // that share a scale

constexpr std::uint64_t coded_words(Coding coding, std::uint64_t elements) {
  if (coding == Coding::kFloat32) return elements;
  if (has_blocks(coding)) {
    const std::uint64_t blocks = (elements + kBlockElements - 1) / kBlockElements;
    return (blocks + 1) / 2 + blocks * kBlockElements / (coding == Coding::kInt8 ? 4 : 8);
  }
  return coding == Coding::kTwoBit ? (elements + 15) / 16 : (elements + 1) / 2;
}

// Rounds to nearest, ties to even. `words` has the size that coded_words gives. Returns false if
// `type` is float16 and some value is too large for it or not finite; see require_fit.
bool encode(std::span<const float> values, DType type, std::span<float> words);

// `rounded` = what decoding the encoded `values` gives. They may be the same array. Returns what
// `encode` does.
bool round_to(std::span<const float> values, DType type, std::span<float> rounded);

// Throws Error if a finite one of `values` becomes infinite as float16. `what` names them, as in
// "worker 2's gradient for key 'fc1' in step 7".
void require_fit(std::span<const float> values, std::string_view what);

// MXNet's 2-bit compression with error feedback. Adds gain * value to each residual. One that
// reaches +threshold is sent as the bits 11, one that reaches -threshold as 10, and either gives up
// what was sent; the others are 00. The first element takes the top bits of the first byte.
//
// If any sum is not finite, it returns false and changes no residual. Those elements are then sent
// as 01, which MXNet does not use and which decodes to NaN, and the others as 00.
bool encode_two_bit(std::span<const float> values, float gain, float threshold,
                    std::span<float> residual, std::span<float> words);

// Exact. Only 2bit has a threshold.
void decode(std::span<const float> words, Coding coding, float threshold, std::span<float> values);

}  // namespace paceline
