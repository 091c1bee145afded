#include "worker/device/cpu/patches.h"

#include <algorithm>
#include <array>

#include "common/tensor/update_kernels.h"

namespace paceline::cpu {
namespace {

// Calls visit(offset in the matrix, offset in the image, count) for each line of each window,
// without its padding, in rising order of the first.
template <typename Visit>
void for_each_run(const Patches& patches, const Visit& visit) {
  const ImageShape in = patches.input;
  const Window window = patches.window;
  const std::size_t channels = in.channels;
  std::size_t line = 0;
  for (int row = 0; row < patches.output.height; ++row) {
    const int top = row * window.stride - window.padding;
    for (int column = 0; column < patches.output.width; ++column) {
      const int left = column * window.stride - window.padding;
      const int first = std::max(left, 0);
      const int end = std::min(left + window.size, in.width);
      for (int y = top; y < top + window.size; ++y, line += window.size * channels) {
        if (y < 0 || y >= in.height || first >= end) continue;
        visit(line + (first - left) * channels,
              (static_cast<std::size_t>(y) * in.width + first) * channels,
              (end - first) * channels);
      }
    }
  }
}

}  // namespace

void Patches::gather(const float* image, float* matrix) const {
  float* filled = matrix;
  for_each_run(*this, [&](std::size_t to, std::size_t from, std::size_t count) {
    std::fill(filled, matrix + to, 0.0F);
    filled = std::copy_n(image + from, count, matrix + to);
  });
  std::fill(filled, matrix + rows() * columns(), 0.0F);
}

void Patches::scatter(const float* matrix, float* image) const {
  for_each_run(*this, [&](std::size_t from, std::size_t to, std::size_t count) {
    weighted_sum(std::array{Term{image + to}, Term{matrix + from}}, {image + to, count});
  });
}

}  // namespace paceline::cpu
