#pragma once

// A key travels in slices, so that the start of a large one is on the network while its end is
// still on the device. A slice is a run of whole chunks, and fits a device's scratch memory.

#include <algorithm>
#include <compare>
#include <cstdint>

#include "common/protocol/chunk_layout.h"

namespace paceline {

inline constexpr std::uint32_t kSliceChunks = 128;
inline constexpr std::uint64_t kSliceElements = kSliceChunks * kChunkElements;

struct SliceId {
  std::uint32_t key = 0;
  std::uint32_t index = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy takes the implied comparison with 0 for one
  auto operator<=>(const SliceId&) const = default;
};

// Both for a key of `elements`.
constexpr std::uint32_t count_slices(std::uint64_t elements) {
  return static_cast<std::uint32_t>((elements + kSliceElements - 1) / kSliceElements);
}

constexpr Extent slice_extent(std::uint64_t elements, std::uint32_t index) {
  const std::uint64_t offset = index * kSliceElements;
  return {offset, std::min(kSliceElements, elements - offset)};
}

}  // namespace paceline
