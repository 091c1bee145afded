#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace paceline {

enum class DType : std::uint8_t { kFloat32, kFloat16, kBFloat16 };

constexpr std::size_t size_of(DType type) { return type == DType::kFloat32 ? 4 : 2; }

// Whether a finite value becomes infinite when it is rounded to float16.
constexpr bool overflows_float16(float value) {
  const float size = value < 0 ? -value : value;
  return size >= 65520.0F && size <= std::numeric_limits<float>::max();
}

// "float32", "float16" or "bfloat16".
std::string_view name_of(DType type);
std::vector<std::string> dtype_names();

// Throws UsageError for any other name.
DType parse_dtype(std::string_view name);

// Reads `to.size()` elements of `type` from host memory of any alignment. Exact.
void widen(const void* from, DType type, std::span<float> to);

// Writes `from.size()` elements of `type` to such memory, rounding to nearest, ties to even.
void narrow(std::span<const float> from, DType type, void* to);

}  // namespace paceline
