// Summed over channels, each of the 16 products of winograd_transforms.h is a matrix product with
// one row for each tile. Tiles are taken in blocks, so that their transforms stay in the cache.

#include <algorithm>

#include "worker/device/cpu/linear_kernel.h"
#include "worker/device/cpu/matrix.h"
#include "worker/device/cpu/winograd_transforms.h"

namespace paceline::cpu {
namespace {

constexpr std::size_t kProducts = 16;

// One matrix for each product.
class Planes {
 public:
  // The gap keeps the planes out of each other's cache sets.
  Planes(Scratch& scratch, std::size_t rows, std::size_t columns)
      : rows_(rows),
        columns_(columns),
        pitch_((rows * columns / kWinogradLanes | 1) * kWinogradLanes),
        values_(scratch.floats(kProducts * pitch_)) {}

  float* at(std::size_t plane, std::size_t row) const {
    return values_ + plane * pitch_ + row * columns_;
  }
  Matrix matrix(std::size_t plane) const { return {at(plane, 0), rows_, columns_}; }

  // The same row of every plane.
  template <typename Float>
  Square<Float> square(std::size_t row) const {
    Square<Float> result;
    for (std::size_t plane = 0; plane < kProducts; ++plane) result[plane] = at(plane, row);
    return result;
  }

  // Shares out the rows of all planes between the threads: calls work(plane, first row, end row).
  template <typename Work>
  void for_each_range(const Work& work) const {
    parallel_for(kProducts * rows_, 1, [&](Subrange range) {
      for (std::size_t plane = range.begin / rows_; plane * rows_ < range.end; ++plane) {
        const std::size_t first = plane * rows_;
        work(plane, std::max(range.begin, first) - first, std::min(range.end - first, rows_));
      }
    });
  }

 private:
  std::size_t rows_;
  std::size_t columns_;
  std::size_t pitch_;
  float* values_;
};

// An NHWC array, cut into tiles of 2x2 pixels.
template <typename Float>
struct Tiled {
  Float* values;
  ImageShape shape;

  std::size_t across() const { return (shape.width + 1) / 2; }
  std::size_t per_sample() const { return across() * ((shape.height + 1) / 2); }

  // The pixels of a tile and of `border` more on each side. Those outside the image are null.
  Square<Float> square(std::size_t tile, int border) const {
    Float* sample = values + tile / per_sample() * shape.size();
    const int top = static_cast<int>(tile % per_sample() / across()) * 2;
    const int left = static_cast<int>(tile % across()) * 2;
    Square<Float> result{};
    std::size_t i = 0;
    for (int y = top - border; y < top + 2 + border; ++y) {
      for (int x = left - border; x < left + 2 + border; ++x, ++i) {
        if (y < 0 || y >= shape.height || x < 0 || x >= shape.width) continue;
        result[i] = sample + (static_cast<std::size_t>(y) * shape.width + x) * shape.channels;
      }
    }
    return result;
  }
};

Planes transform_tiles(Transform kind, const Tiled<const float>& from, Subrange tiles,
                       Scratch& scratch) {
  const Planes planes(scratch, tiles.size(), from.shape.channels);
  const int border = kind == Transform::kInput ? 1 : 0;
  parallel_for_each(tiles.size(), [&](std::size_t row) {
    transform(kind, from.square(tiles.begin + row, border), planes.square<float>(row),
              from.shape.channels);
  });
  return planes;
}

class WinogradConvolution final : public LinearKernel {
 public:
  explicit WinogradConvolution(const KernelSpec& spec)
      : LinearKernel(spec), inputs_(spec.input.channels), outputs_(spec.output.channels) {}

 private:
  // Every block reads all the transformed weights, so wider layers need longer blocks.
  template <typename Work>
  void for_each_block(const Launch& launch, const Work& work) const {
    const std::size_t tiles = Tiled<float>{nullptr, spec().input}.per_sample() * launch.pass.live;
    const std::size_t longest = (inputs_ + outputs_) * thread_count();
    const std::size_t blocks = (tiles + longest - 1) / longest;
    for (std::size_t i = 0; i < blocks; ++i)
      work(Subrange{i, tiles * i / blocks, tiles * (i + 1) / blocks});
  }

  // The 3x3 vectors over input channels that belong to one output channel.
  template <typename Float>
  Square<Float> filter(Float* weights, std::size_t output, bool flipped = false) const {
    Square<Float> result{};
    for (std::size_t i = 0; i < 9; ++i)
      result[flipped ? 8 - i : i] = weights + (output * 9 + i) * inputs_;
    return result;
  }

  // The input's gradient is the convolution of the output's with the filters turned half round.
  void convolve(const Launch& launch, const Tiled<const float>& from, const Tiled<float>& to,
                bool backward) const {
    const Planes weights(launch.workspace.weights, outputs_, inputs_);
    parallel_for_each(outputs_, [&](std::size_t output) {
      transform(Transform::kWeights,
                filter<const float>(launch.parameters.weight, output, backward),
                weights.square<float>(output), inputs_);
    });
    for_each_block(launch, [&](Subrange tiles) {
      const Planes sources =
          transform_tiles(Transform::kInput, from, tiles, launch.workspace.activation);
      const Planes products(launch.workspace.algorithm, tiles.size(), to.shape.channels);
      products.for_each_range([&](std::size_t plane, std::size_t begin, std::size_t end) {
        const Matrix filters = weights.matrix(plane);
        multiply(sources.matrix(plane).row_range(begin, end),
                 backward ? filters : filters.transpose(), products.at(plane, begin));
      });
      parallel_for_each(tiles.size(), [&](std::size_t row) {
        transform(Transform::kOutput, products.square<const float>(row),
                  to.square(tiles.begin + row, 0), to.shape.channels,
                  backward && spec().accumulates);
      });
    });
  }

  void compute_output(const Launch& launch) override {
    convolve(launch, {launch.input, spec().input}, {launch.output, spec().output},
             /*backward=*/false);
  }

  void compute_input_gradient(const Launch& launch) override {
    convolve(launch, {launch.output_gradient, spec().output}, {launch.input_gradient, spec().input},
             /*backward=*/true);
  }

  void compute_weight_gradient(const Launch& launch) override {
    Workspace& workspace = launch.workspace;
    const Planes sums(workspace.weights, outputs_, inputs_);
    for_each_block(launch, [&](Subrange tiles) {
      const Planes sources = transform_tiles(Transform::kInput, {launch.input, spec().input}, tiles,
                                             workspace.activation);
      const Planes gradients =
          transform_tiles(Transform::kOutputGradient, {launch.output_gradient, spec().output},
                          tiles, workspace.algorithm);
      sums.for_each_range([&](std::size_t plane, std::size_t begin, std::size_t end) {
        multiply(gradients.matrix(plane).transpose().row_range(begin, end), sources.matrix(plane),
                 sums.at(plane, begin), /*accumulates=*/tiles.index > 0);
      });
    });
    parallel_for_each(outputs_, [&](std::size_t output) {
      transform(Transform::kWeightGradient, sums.square<const float>(output),
                filter(launch.gradients.weight, output), inputs_);
    });
  }

  std::size_t inputs_;
  std::size_t outputs_;
};

}  // namespace

std::unique_ptr<Kernel> make_winograd_convolution(const KernelSpec& spec) {
  return std::make_unique<WinogradConvolution>(spec);
}

}  // namespace paceline::cpu
