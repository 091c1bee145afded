#pragma once

// Adds up an NHWC array by channel in one launch, and in a fixed order.
//
// The channels are cut into tiles, and each tile's rows are dealt to a few blocks of threads. A
// block leaves its sums in memory and takes a ticket. The block that takes a tile's last ticket
// adds all of them up, in the order of the blocks, so it does not matter which block that is.
//
// Such a kernel has a `ReductionGrid grid`, `kSums`, and two functions:
//   Sums<kSums, N> add_up<T, N>(const Column&)     one thread's share
//   void finish<T>(channel, Totals<kSums>)         takes a channel's totals

#include <algorithm>

#include "worker/device/cuda/kernels/sweep.h"

namespace paceline::cuda {

inline constexpr Index kReductionBlock = 512;

template <int Count, int N>
struct Sums {
  Pack<float, N> of[Count];
};

template <int Count>
struct Totals {
  float of[Count];
};

struct ReductionGrid {
  DType type = DType::kFloat32;
  Index lanes = 1;
  Index rows = 0;
  Index columns = 1;  // packs in a row
  Index width = 1;    // columns in a tile
  Index tiles = 1;
  Index slices = 1;  // blocks for each tile

  float* partials = nullptr;  // room for `partial_count`
  Index* tickets = nullptr;   // one for each tile; zero before and after

  constexpr Index blocks() const { return tiles * slices; }
  constexpr std::size_t partial_count(int sums) const {
    return std::size_t{blocks()} * sums * width * lanes;
  }
};

// Has at most `most_blocks`, unless one row needs more. Fewer rows never get more blocks.
constexpr ReductionGrid plan_reduction(DType type, std::size_t rows, std::size_t channels,
                                       std::size_t most_blocks) {
  constexpr std::size_t kFewestRows = 4;  // for each thread
  const Index lanes = lanes_for(type, channels);
  const auto columns = static_cast<Index>(channels / lanes);
  // Eight packs are a cache line. Wider tiles would leave more for the last block to add.
  const Index width = std::min<Index>(columns, lanes == 1 ? 32 : 8);
  const Index tiles = (columns + width - 1) / width;
  const std::size_t slices =
      std::min(rows / (kReductionBlock / width * kFewestRows), most_blocks / tiles);
  return {type,
          lanes,
          static_cast<Index>(rows),
          columns,
          width,
          tiles,
          static_cast<Index>(std::max<std::size_t>(slices, 1))};
}

// The work of a block, as phases that all its threads finish before any starts the next. They pass
// values through `shared`, which has kSharedFloats. Only a tile's last block runs the last two.
template <typename Work, typename T, int N>
struct Reduction {
  static constexpr Index kSharedFloats = kReductionBlock * Work::kSums * N;

  Work kernel;

  PACELINE_HOST_DEVICE Index tile_of(Index block) const { return block % kernel.grid.tiles; }
  PACELINE_HOST_DEVICE Index* ticket(Index block) const {
    return kernel.grid.tickets + tile_of(block);
  }

  // Rows are taken from the last to the first. The end of an array was written last and is still in
  // the cache, and so is its start when the sweep that follows begins there.
  PACELINE_HOST_DEVICE void add_rows(Index block, Index thread, float* shared) const {
    const ReductionGrid& grid = kernel.grid;
    const Index line = thread / grid.width;
    if (line >= lines()) return;
    const Index column = tile_of(block) * grid.width + thread % grid.width;
    const Index from_end = block / grid.tiles * lines() + line;
    const Index step = grid.slices * lines();
    Sums<Work::kSums, N> sums{};
    if (column < grid.columns && from_end < grid.rows) {
      sums = kernel.template add_up<T, N>(
          Column{column, (grid.rows - 1 - from_end) * grid.columns + column,
                 0 - step * grid.columns, (grid.rows - from_end + step - 1) / step});
    }
    PACELINE_UNROLL
    for (int sum = 0; sum < Work::kSums; ++sum) {
      store<float, N>(shared, (line * Work::kSums + sum) * grid.width + thread % grid.width,
                      [&](int lane) { return sums.of[sum][lane]; });
    }
  }

  PACELINE_HOST_DEVICE void add_threads(Index block, Index thread, const float* shared) const {
    if (thread >= span()) return;
    partials_of(block)[block / kernel.grid.tiles * span() + thread] =
        total(shared + thread, lines(), span());
  }

  PACELINE_HOST_DEVICE void add_blocks(Index block, Index thread, float* shared) const {
    const Index part = thread / span();
    if (part >= parts()) return;
    shared[thread] = total(partials_of(block) + thread,
                           (kernel.grid.slices - part + parts() - 1) / parts(), parts() * span());
  }

  PACELINE_HOST_DEVICE void finish(Index block, Index thread, const float* shared) const {
    const Index channels = kernel.grid.width * N;
    const Index channel = tile_of(block) * channels + thread;
    if (thread >= channels || channel >= kernel.grid.columns * N) return;
    Totals<Work::kSums> totals;
    PACELINE_UNROLL
    for (int sum = 0; sum < Work::kSums; ++sum) {
      totals.of[sum] = total(shared + sum * channels + thread, parts(), span());
    }
    kernel.template finish<T>(channel, totals);
  }

 private:
  // The rows that a block reads at once.
  PACELINE_HOST_DEVICE Index lines() const { return kReductionBlock / kernel.grid.width; }
  // The sums of a tile.
  PACELINE_HOST_DEVICE Index span() const { return Work::kSums * kernel.grid.width * N; }
  // The threads of the last block that share one of those.
  PACELINE_HOST_DEVICE Index parts() const {
    const Index most = kReductionBlock / span();
    return most < kernel.grid.slices ? most : kernel.grid.slices;
  }

  PACELINE_HOST_DEVICE float* partials_of(Index block) const {
    return kernel.grid.partials + tile_of(block) * kernel.grid.slices * span();
  }

  PACELINE_HOST_DEVICE static float total(const float* first, Index count, Index stride) {
    float sum = 0;
    PACELINE_UNROLL_8
    for (Index i = 0; i < count; ++i) sum += first[i * stride];
    return sum;
  }
};

}  // namespace paceline::cuda
