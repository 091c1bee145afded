#pragma once

// Batch norm with its addition and ReLU: in each direction a reduction, and a sweep that writes.

#include "worker/device/cuda/kernels/reduction.h"
#include "worker/device/operations.h"

namespace paceline::cuda::kernels {

// One float for each channel, kept from forward for backward.
struct NormState {
  static constexpr int kArrays = 6;

  float* mean = nullptr;
  float* variance = nullptr;  // biased
  float* scale = nullptr;     // the output is input * scale + shift
  float* shift = nullptr;
  // The part of the input's gradient that comes through the batch's statistics is
  // (input - mean) * slope + offset.
  float* slope = nullptr;
  float* offset = nullptr;
};

// Turns a channel's statistics into its state.
struct NormAffine {
  BatchNorm operation;
  ParameterPointers parameters;
  NormState state;

  PACELINE_HOST_DEVICE void set(Index c, float mean, float variance) const {
    const float weight = operation.fixed_scale ? 1 : parameters.weight[c];
    const float scale = weight / sqrtf(variance + operation.epsilon);
    state.mean[c] = mean;
    state.variance[c] = variance;
    state.scale[c] = scale;
    state.shift[c] = parameters.bias[c] - mean * scale;
  }
};

// Adds up d and its square, where d is the distance from the channel's first value. Squares of the
// values themselves would lose the variance under a large mean.
struct NormBatchStatistics {
  static constexpr int kSums = 2;

  ReductionGrid grid;
  const void* input = nullptr;
  NormAffine affine;

  template <typename T, int N>
  PACELINE_HOST_DEVICE Sums<kSums, N> add_up(const Column& column) const {
    const auto origin = load<T, N>(input, column.number);
    Sums<kSums, N> sums{};
    column.visit<8>([&](Index i) { return load<T, N>(input, i); },
                    [&](Index /*i*/, const Pack<T, N>& x) {
                      PACELINE_UNROLL
                      for (int lane = 0; lane < N; ++lane) {
                        const float distance = x[lane] - origin[lane];
                        sums.of[0].lane[lane] += distance;
                        sums.of[1].lane[lane] += distance * distance;
                      }
                    });
    return sums;
  }

  template <typename T>
  PACELINE_HOST_DEVICE void finish(Index c, const Totals<kSums>& totals) const {
    const auto pixels = static_cast<float>(grid.rows);
    const float distance = totals.of[0] / pixels;
    affine.set(c, read<T>(input, c) + distance,
               rectify(totals.of[1] / pixels - distance * distance));
  }
};

// Outside training. A thread for each channel.
struct NormRunningStatistics {
  Index threads = 0;
  NormAffine affine;

  PACELINE_HOST_DEVICE void run(Index c) const {
    affine.set(c, affine.parameters.mean[c], affine.parameters.variance[c]);
  }
};

struct NormApply {
  Sweep grid;
  const void* input = nullptr;
  const void* addend = nullptr;  // may be null
  void* output = nullptr;
  NormState state;
  bool relu = false;
  // May be null. Gets a byte for each pack, with a bit for each lane that the ReLU lets through.
  std::uint8_t* mask = nullptr;

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index thread) const {
    static_assert(N <= 8);
    struct Item {
      Pack<T, N> input, addend;
    };
    const Column column = grid.column_of(thread);
    const auto scale = column.channels<N>(state.scale);
    const auto shift = column.channels<N>(state.shift);
    column.visit<4>(
        [&](Index i) {
          return Item{load<T, N>(input, i),
                      addend != nullptr ? load<T, N>(addend, i) : Pack<T, N>{}};
        },
        [&](Index i, const Item& item) {
          unsigned bits = 0;
          store<T, N>(output, i, [&](int lane) {
            const float value =
                fmaf(item.input[lane], scale[lane], shift[lane]) + item.addend[lane];
            bits |= value <= 0 ? 0 : 1U << lane;
            return relu ? rectify(value) : value;
          });
          if (mask != nullptr) mask[i] = static_cast<std::uint8_t>(bits);
        });
  }
};

// What both passes of backward read. Neither reads the output: a ReLU's mask comes from repeating
// the affine map, or after an addend from the bits that forward kept.
struct NormBackward {
  const void* input = nullptr;
  void* gradient = nullptr;  // of the output
  bool masks_by_input = false;
  NormState state;

  // `affine` is the value before the ReLU.
  PACELINE_HOST_DEVICE float masked(float g, float affine) const {
    return masks_by_input && affine <= 0 ? 0 : g;
  }
};

// With g the masked gradient, adds up g and g * (input - mean). A mask of bits is applied in place,
// which leaves the addend's gradient.
struct NormParameterGradients {
  static constexpr int kSums = 2;

  ReductionGrid grid;
  NormBackward norm;
  const std::uint8_t* mask = nullptr;  // may be null
  BatchNorm operation;
  float statistics_scale = 1;
  ParameterPointers gradients;

  template <typename T, int N>
  PACELINE_HOST_DEVICE Sums<kSums, N> add_up(const Column& column) const {
    struct Item {
      Pack<T, N> input, gradient;
      unsigned bits;
    };
    const auto mean = column.channels<N>(norm.state.mean);
    const auto scale = column.channels<N>(norm.state.scale);
    const auto shift = column.channels<N>(norm.state.shift);
    Sums<kSums, N> sums{};
    column.visit<4>(
        [&](Index i) {
          return Item{load<T, N>(norm.input, i), load<T, N>(norm.gradient, i),
                      mask != nullptr ? mask[i] : ~0U};
        },
        [&](Index i, const Item& item) {
          Pack<float, N> g;
          PACELINE_UNROLL
          for (int lane = 0; lane < N; ++lane) {
            const float x = item.input[lane];
            const float passed = (item.bits >> lane & 1) != 0 ? item.gradient[lane] : 0;
            g.lane[lane] = norm.masked(passed, fmaf(x, scale[lane], shift[lane]));
            sums.of[0].lane[lane] += g[lane];
            sums.of[1].lane[lane] += g[lane] * (x - mean[lane]);
          }
          if (mask != nullptr) store<T, N>(norm.gradient, i, [&](int lane) { return g[lane]; });
        });
    return sums;
  }

  template <typename T>
  PACELINE_HOST_DEVICE void finish(Index c, const Totals<kSums>& totals) const {
    const NormState& state = norm.state;
    const auto pixels = static_cast<float>(grid.rows);
    const float mean = state.mean[c];
    const float variance = state.variance[c];
    const float scale = state.scale[c];
    const float inverse_deviation = 1 / sqrtf(variance + operation.epsilon);
    const float bias_gradient = totals.of[0];
    const float weight_gradient = totals.of[1] * inverse_deviation;
    // A single value has no unbiased variance; its biased one is zero.
    const float unbias = pixels > 1 ? pixels / (pixels - 1) : 1;
    gradients.bias[c] = bias_gradient;
    gradients.weight[c] = operation.fixed_scale ? 0 : weight_gradient;
    gradients.mean[c] = mean * statistics_scale;
    gradients.variance[c] = variance * unbias * statistics_scale;
    state.slope[c] = -scale * weight_gradient * inverse_deviation / pixels;
    state.offset[c] = -scale * bias_gradient / pixels;
  }
};

struct NormInputGradient {
  Sweep grid;
  NormBackward norm;
  void* input_gradient = nullptr;
  bool accumulates = false;

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index thread) const {
    struct Item {
      Pack<T, N> input, gradient, before;
    };
    const Column column = grid.column_of(thread);
    const auto mean = column.channels<N>(norm.state.mean);
    const auto scale = column.channels<N>(norm.state.scale);
    const auto shift = column.channels<N>(norm.state.shift);
    const auto slope = column.channels<N>(norm.state.slope);
    const auto offset = column.channels<N>(norm.state.offset);
    column.visit<2>(
        [&](Index i) {
          return Item{load<T, N>(norm.input, i), load<T, N>(norm.gradient, i),
                      accumulates ? load<T, N>(input_gradient, i) : Pack<T, N>{}};
        },
        [&](Index i, const Item& item) {
          store<T, N>(input_gradient, i, [&](int lane) {
            const float x = item.input[lane];
            const float g = norm.masked(item.gradient[lane], fmaf(x, scale[lane], shift[lane]));
            return g * scale[lane] + ((x - mean[lane]) * slope[lane] + offset[lane]) +
                   item.before[lane];
          });
        });
  }
};

}  // namespace paceline::cuda::kernels
