#include "common/tensor/tensor_layout.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "common/base/error.h"

namespace paceline {
namespace {

struct Axis {
  std::uint64_t side = 1;
  std::uint64_t stride = 1;  // in memory
};

// The file's axes, with neighbours merged where they are neighbours in memory too. Never none.
std::vector<Axis> file_axes(const TensorLayout& layout) {
  if (layout.axis_order.empty()) return {{element_count(layout.shape), 1}};
  Shape strides(layout.shape.size(), 1);
  for (std::size_t axis = strides.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * layout.shape[axis];
  }
  std::vector<Axis> axes(1);
  for (const std::uint32_t number : layout.axis_order) {
    const Axis axis{layout.shape[number], strides[number]};
    if (axis.side == 1) continue;
    if (axes.back().side == 1 || axes.back().stride == axis.side * axis.stride) {
      axes.back() = {axes.back().side * axis.side, axis.stride};
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

// Calls visit(position in the file, position in memory) for every element, in file order.
template <typename Visit>
void for_each_element(const TensorLayout& layout, Visit visit) {
  const std::uint64_t count = element_count(layout.shape);
  std::vector<Axis> axes = file_axes(layout);
  const Axis row = axes.back();
  axes.pop_back();
  Shape index(axes.size(), 0);
  std::uint64_t in_memory = 0;
  for (std::uint64_t in_file = 0; in_file < count; in_file += row.side) {
    for (std::uint64_t i = 0; i < row.side; ++i) visit(in_file + i, in_memory + i * row.stride);
    for (std::size_t place = axes.size(); place-- > 0;) {
      in_memory += axes[place].stride;
      if (++index[place] < axes[place].side) break;
      in_memory -= axes[place].stride * axes[place].side;
      index[place] = 0;
    }
  }
}

}  // namespace

std::uint64_t element_count(const Shape& shape) {
  constexpr std::uint64_t kLimit = std::uint64_t{1} << 62;
  std::uint64_t count = 1;
  for (const std::uint64_t side : shape) {
    if (side != 0 && count > (kLimit - 1) / side) {
      fail("a tensor of shape ({}) is too large", fmt::join(shape, ", "));
    }
    count *= side;
  }
  return count;
}

void validate(const TensorLayout& layout) {
  std::vector<std::uint32_t> axes(layout.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (!layout.axis_order.empty() && !std::ranges::is_permutation(layout.axis_order, axes)) {
    fail("axis order ({}) is not a permutation of {} axes", fmt::join(layout.axis_order, ", "),
         axes.size());
  }
  if (element_count(shape_in_file(layout)) != element_count(layout.shape)) {
    fail("file shape ({}) and shape ({}) differ in size", fmt::join(layout.file_shape, ", "),
         fmt::join(layout.shape, ", "));
  }
}

Shape shape_in_file(const TensorLayout& layout) {
  if (!layout.file_shape.empty()) return layout.file_shape;
  if (layout.axis_order.empty()) return layout.shape;
  Shape shape;
  for (const std::uint32_t axis : layout.axis_order) shape.push_back(layout.shape[axis]);
  return shape;
}

void to_file_order(const TensorLayout& layout, std::span<const float> memory,
                   std::span<float> file) {
  for_each_element(layout, [&](std::uint64_t f, std::uint64_t m) { file[f] = memory[m]; });
}

void to_memory_order(const TensorLayout& layout, std::span<const float> file,
                     std::span<float> memory) {
  for_each_element(layout, [&](std::uint64_t f, std::uint64_t m) { memory[m] = file[f]; });
}

}  // namespace paceline
