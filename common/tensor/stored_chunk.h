#pragma once

// A chunk in a worker's host memory. It always has room for float32. What a GPU reads or writes may
// be stored in 16 bits, and then fills the first half of that room, so a reply of any type can land
// on top of a push of any other.

#include <span>

#include "common/tensor/codec.h"
#include "common/tensor/update_kernels.h"

namespace paceline {

// The part of `room` that elements of `type` fill.
template <typename Float>
std::span<Float> stored_words(std::span<Float> room, DType type) {
  return room.first(coded_words(coding_of(type), room.size()));
}

// As float32: in place if it is that already, and otherwise at the start of `spare`.
inline std::span<const float> load_chunk(std::span<const float> room, DType type,
                                         std::span<float> spare) {
  if (type == DType::kFloat32) return room;
  decode(stored_words(room, type), coding_of(type), 0, spare.first(room.size()));
  return spare.first(room.size());
}

// Rounds `values` to `type`, as a cast would. They do not lie in `room`.
inline void store_chunk(std::span<const float> values, DType type, float* room) {
  if (type == DType::kFloat32) return copy_streaming(values, room);
  encode(values, type, stored_words(std::span(room, values.size()), type));
}

}  // namespace paceline
