#pragma once

// Stream::sum_squares, for many arrays in one launch. Each thread makes one partial sum, so a warp
// reads neighbouring elements of one block.

#include "common/tensor/squares.h"
#include "worker/device/cuda/kernels/grid.h"
#include "worker/device/device.h"

namespace paceline::cuda::kernels {

struct SumSquares {
  // A kernel's arguments may take 4 KiB.
  static constexpr int kMostArrays = 96;
  static constexpr Index kBlock = kSquareBlock;
  static constexpr Index kPartials = kPartialSquares;

  Grid grid;
  SquareSum arrays[kMostArrays] = {};        // those that have 16 bits hold the grid's type
  Index first_thread[kMostArrays + 1] = {};  // of each array, and then the end
  int count = 0;

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index thread) const {
    int array = 0;
    while (thread >= first_thread[array + 1]) ++array;
    const SquareSum& sum = arrays[array];
    const Index partial = thread - first_thread[array];
    sum.partials[partial] =
        sum.type == DType::kFloat32 ? add_up<float>(sum, partial) : add_up<T>(sum, partial);
  }

  template <typename T>
  PACELINE_HOST_DEVICE static double add_up(const SquareSum& sum, Index partial) {
    const Index start = partial / kPartials * kBlock;
    const Index end = sum.count - start < kBlock ? static_cast<Index>(sum.count) : start + kBlock;
    double total = 0;
    PACELINE_UNROLL_8
    for (Index i = start + partial % kPartials; i < end; i += kPartials) {
      const double value = read<T>(sum.values, i) * sum.factor;
      total += value * value;
    }
    return total;
  }
};

static_assert(sizeof(SumSquares) + sizeof(Index) <= 4096);

}  // namespace paceline::cuda::kernels
