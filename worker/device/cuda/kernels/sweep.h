#pragma once

// Passes over an NHWC array that use values by channel. Each thread keeps to one column of packs,
// so its channels' values stay in registers, and neighbouring threads read neighbouring memory.

#include <algorithm>

#include "worker/device/cuda/kernels/grid.h"

namespace paceline::cuda {

// The packs that one thread takes.
struct Column {
  Index number = 0;  // its place in a row
  Index first = 0;
  Index step = 0;  // wraps around to go backwards
  Index count = 0;

  // Calls `use(index, read(index))` for each pack. Reads go `Depth` ahead, which keeps enough of
  // them in flight to hide the memory's latency.
  template <int Depth, typename Read, typename Use>
  PACELINE_HOST_DEVICE void visit(const Read& read, const Use& use) const {
    Index index = first;
    Index left = count;
    for (; left >= Depth; left -= Depth, index += Depth * step) {
      decltype(read(index)) items[Depth];
      PACELINE_UNROLL
      for (int i = 0; i < Depth; ++i) items[i] = read(index + i * step);
      PACELINE_UNROLL
      for (int i = 0; i < Depth; ++i) use(index + i * step, items[i]);
    }
    for (; left > 0; --left, index += step) use(index, read(index));
  }

  // Its share of an array with one float for each channel.
  template <int N>
  PACELINE_HOST_DEVICE Pack<float, N> channels(const float* values) const {
    return load<float, N>(values, number);
  }
};

struct Sweep : PackedGrid {
  Index packs = 0;    // in the array; at least `threads`
  Index columns = 1;  // packs in a row; divides `threads`

  PACELINE_HOST_DEVICE Column column_of(Index thread) const {
    return {thread % columns, thread, threads, (packs - thread + threads - 1) / threads};
  }
};

// Has at most `most_threads`, unless one row needs more.
constexpr Sweep plan_sweep(DType type, std::size_t rows, std::size_t channels,
                           std::size_t most_threads) {
  constexpr std::size_t kFewestRows = 4;
  const Index lanes = lanes_for(type, channels);
  const std::size_t columns = channels / lanes;
  const std::size_t groups =
      std::max<std::size_t>(std::min(rows / kFewestRows, most_threads / columns), 1);
  return {{static_cast<Index>(groups * columns), type, lanes},
          static_cast<Index>(rows * columns),
          static_cast<Index>(columns)};
}

}  // namespace paceline::cuda
