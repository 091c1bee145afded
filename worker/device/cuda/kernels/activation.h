#pragma once

// The bias and activation that follow a convolution or a dense layer.

#include "worker/device/cuda/kernels/reduction.h"
#include "worker/device/operation.h"

namespace paceline::cuda::kernels {

// values = activation(values + bias).
struct Activate {
  Sweep grid;
  void* values = nullptr;
  const float* bias = nullptr;  // may be null
  Activation activation = Activation::kNone;

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index thread) const {
    const Column column = grid.column_of(thread);
    const auto shift = bias != nullptr ? column.channels<N>(bias) : Pack<float, N>{};
    column.visit<4>([&](Index i) { return load<T, N>(values, i); },
                    [&](Index i, const Pack<T, N>& in) {
                      store<T, N>(values, i, [&](int lane) {
                        const float value = in[lane] + shift[lane];
                        if (activation == Activation::kTanh) return tanhf(value);
                        return activation == Activation::kRelu ? rectify(value) : value;
                      });
                    });
  }
};

// Carries `gradient` back through the activation in place, and adds it up for the bias.
struct Deactivate {
  static constexpr int kSums = 1;

  ReductionGrid grid;
  const void* output = nullptr;  // not read without an activation
  void* gradient = nullptr;
  Activation activation = Activation::kNone;
  float* bias_gradient = nullptr;  // may be null

  template <typename T, int N>
  PACELINE_HOST_DEVICE Sums<kSums, N> add_up(const Column& column) const {
    struct Item {
      Pack<T, N> gradient, output;
    };
    const bool active = activation != Activation::kNone;
    Pack<float, N> sum{};
    column.visit<4>(
        [&](Index i) {
          return Item{load<T, N>(gradient, i), active ? load<T, N>(output, i) : Pack<T, N>{}};
        },
        [&](Index i, const Item& item) {
          Pack<float, N> back;
          PACELINE_UNROLL
          for (int lane = 0; lane < N; ++lane) {
            back.lane[lane] = through(item.gradient[lane], item.output[lane]);
            sum.lane[lane] += back[lane];
          }
          if (active) store<T, N>(gradient, i, [&](int lane) { return back[lane]; });
        });
    return {{sum}};
  }

  template <typename T>
  PACELINE_HOST_DEVICE void finish(Index c, const Totals<kSums>& totals) const {
    if (bias_gradient != nullptr) bias_gradient[c] = totals.of[0];
  }

  PACELINE_HOST_DEVICE float through(float g, float y) const {
    if (activation == Activation::kTanh) return g * (1 - y * y);
    return activation == Activation::kRelu && y <= 0 ? 0 : g;
  }
};

}  // namespace paceline::cuda::kernels
