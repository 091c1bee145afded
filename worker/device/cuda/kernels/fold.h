#pragma once

// Space-to-depth. A convolution of stride S is one of stride 1 between its input and its weights,
// if each has had its blocks of S by S pixels folded into the channels of one pixel.

#include "worker/device/cuda/kernels/grid.h"
#include "worker/image_shape.h"

namespace paceline::cuda::kernels {

// A folded pixel has its block's pixels row by row, and then zeros.
struct Folding {
  ImageShape plain;  // of one image, or of one filter
  ImageShape folded;
  int block = 1;
  int padding = 0;  // above the first block, and to its left

  // The elements in one row of a block, which are neighbours in both arrays.
  PACELINE_HOST_DEVICE int run() const { return block * plain.channels; }
};

// Over the folded array.
struct Fold {
  PackedGrid grid;
  Folding folding;
  const void* from = nullptr;
  void* to = nullptr;

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const ImageShape& plain = folding.plain;
    const ImageShape& folded = folding.folded;
    const int block = folding.block;
    const int padding = folding.padding;
    const Index pixel = i * N / folded.channels;
    const Index row = pixel / folded.width;
    const Index image = row / folded.height;
    const int top = static_cast<int>(row % folded.height) * block - padding;
    const int left = (static_cast<int>(pixel % folded.width) * block - padding) * plain.channels;
    const int width = plain.width * plain.channels;
    const auto channel = static_cast<int>(i * N % folded.channels);
    int down = channel / folding.run();
    int across = channel % folding.run();
    store<T, N>(to, i, [&](int /*lane*/) {
      const int y = top + down;
      const int x = left + across;
      const bool inside = down < block && y >= 0 && y < plain.height && x >= 0 && x < width;
      if (++across == folding.run()) {
        across = 0;
        ++down;
      }
      return inside ? read<T>(from, (image * plain.height + y) * width + x) : 0;
    });
  }
};

// Over the plain array, which holds the grid's type, or float32 if wide. Elements that lie in no
// block count as zero.
struct Unfold {
  Grid grid;
  Folding folding;
  const void* from = nullptr;
  void* to = nullptr;
  bool to_wide = false;
  bool accumulates = false;

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const auto& [plain, folded, block, padding] = folding;
    const Index width = plain.width * plain.channels;
    const Index image = i / width / plain.height;
    const int y = static_cast<int>(i / width % plain.height) + padding;
    const int x = static_cast<int>(i % width) + padding * plain.channels;
    float value = 0;
    if (y / block < folded.height && x / folding.run() < folded.width) {
      const Index pixel = (image * folded.height + y / block) * folded.width + x / folding.run();
      value =
          read<T>(from, pixel * folded.channels + y % block * folding.run() + x % folding.run());
    }
    if (accumulates) value += to_wide ? read<float>(to, i) : read<T>(to, i);
    if (to_wide) {
      write<float>(to, i, value);
    } else {
      write<T>(to, i, value);
    }
  }
};

}  // namespace paceline::cuda::kernels
