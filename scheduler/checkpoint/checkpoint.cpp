#include "scheduler/checkpoint/checkpoint.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "common/protocol/chunk_layout.h"

namespace paceline {

void flatten(const ChunkedArray& array, const TensorLayout& layout, std::span<float> file_order,
             std::vector<float>& scratch) {
  const bool reordered = !layout.axis_order.empty();
  if (reordered && scratch.size() < file_order.size()) scratch.resize(file_order.size());
  const std::span<float> whole =
      reordered ? std::span(scratch).first(file_order.size()) : file_order;
  for (std::size_t chunk = 0; chunk < array.size(); ++chunk) {
    const std::span<float> rest = whole.subspan(chunk * kChunkElements);
    if (array[chunk].values.empty()) {
      std::fill_n(rest.begin(), std::min<std::size_t>(rest.size(), kChunkElements), 0.0F);
    } else {
      std::ranges::copy(array[chunk].values, rest.begin());
    }
  }
  if (reordered) to_file_order(layout, whole, file_order);
}

ChunkedArray split_into_chunks(std::vector<float> file_order, const TensorLayout& layout) {
  const auto whole = std::make_shared<std::vector<float>>();
  if (layout.axis_order.empty()) {
    *whole = std::move(file_order);
  } else {
    whole->resize(file_order.size());
    to_memory_order(layout, file_order, *whole);
  }
  ChunkedArray array;
  for (std::span<const float> rest = *whole; !rest.empty();) {
    array.push_back({rest.first(std::min<std::size_t>(rest.size(), kChunkElements)), whole});
    rest = rest.subspan(array.back().values.size());
  }
  return array;
}

void change_layout(KeyState& key, const TensorLayout& layout) {
  if (key.layout == layout) return;
  std::vector<float> scratch;
  const auto change = [&](ChunkedArray& array) {
    std::vector<float> values(element_count(layout.shape));
    flatten(array, key.layout, values, scratch);
    array = split_into_chunks(std::move(values), layout);
  };
  for (ChunkedArray& array : key.arrays) change(array);
  for (auto& [worker, array] : key.residuals) change(array);
  key.layout = layout;
}

}  // namespace paceline
