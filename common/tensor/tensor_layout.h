#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace paceline {

using Shape = std::vector<std::uint64_t>;

// The product of the sides; 1 for a scalar. Throws Error if it does not fit in 62 bits.
std::uint64_t element_count(const Shape& shape);

// How a tensor lies in memory, and how it is written to a model file.
struct TensorLayout {
  Shape shape;  // in memory, row-major
  // Axis i in the file is axis `axis_order[i]` in memory. Empty: the same order.
  std::vector<std::uint32_t> axis_order;
  // The shape that the file states. Empty: `shape` in the file's axis order.
  Shape file_shape;

  bool operator==(const TensorLayout&) const = default;
};

// Throws Error unless `axis_order` is a permutation and both shapes have equal sizes.
void validate(const TensorLayout& layout);

Shape shape_in_file(const TensorLayout& layout);
void to_file_order(const TensorLayout& layout, std::span<const float> memory,
                   std::span<float> file);
void to_memory_order(const TensorLayout& layout, std::span<const float> file,
                     std::span<float> memory);

}  // namespace paceline
