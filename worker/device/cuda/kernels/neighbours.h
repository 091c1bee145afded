#pragma once

// Pools and local response norm. Backward gathers, so no two threads write one element.

#include "worker/device/cuda/kernels/grid.h"
#include "worker/device/operation.h"

namespace paceline::cuda::kernels {

// An NHWC array, in packs.
struct Plane {
  int height = 1;
  int width = 1;
  Index columns = 1;

  struct Coordinates {
    Index sample;
    int y, x;
    Index column;
  };

  PACELINE_HOST_DEVICE Coordinates coordinates_of(Index i) const {
    const Index pixel = i / columns;
    const Index row = pixel / width;
    return {row / height, static_cast<int>(row % height), static_cast<int>(pixel % width),
            i % columns};
  }

  // The same sample and channels as `here`, at another pixel.
  PACELINE_HOST_DEVICE Index at(const Coordinates& here, int y, int x) const {
    return ((here.sample * height + y) * width + x) * columns + here.column;
  }
};

struct Interval {
  int begin, end;
};

PACELINE_HOST_DEVICE inline Interval clipped(int begin, int end, int limit) {
  return {begin < 0 ? 0 : begin, end < limit ? end : limit};
}

// Forward, over the output: notes each winner's place in its window. Of equal values the first
// wins.
struct MaxPool {
  PackedGrid grid;
  Window window;
  Plane in, out;
  const void* input = nullptr;
  void* output = nullptr;
  std::uint8_t* winners = nullptr;

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const Plane::Coordinates here = out.coordinates_of(i);
    const int top = here.y * window.stride - window.padding;
    const int left = here.x * window.stride - window.padding;
    const Interval rows = clipped(top, top + window.size, in.height);
    const Interval columns = clipped(left, left + window.size, in.width);
    Pack<float, N> best{};
    Pack<std::uint8_t, N> winner{};
    for (int y = rows.begin; y < rows.end; ++y) {
      for (int x = columns.begin; x < columns.end; ++x) {
        const auto values = load<T, N>(input, in.at(here, y, x));
        const bool first = y == rows.begin && x == columns.begin;
        PACELINE_UNROLL
        for (int lane = 0; lane < N; ++lane) {
          if (first || values[lane] > best[lane] || std::isnan(values[lane])) {
            best.lane[lane] = values[lane];
            winner.lane[lane] = static_cast<std::uint8_t>((y - top) * window.size + x - left);
          }
        }
      }
    }
    store<T, N>(output, i, [&](int lane) { return best[lane]; });
    reinterpret_cast<Pack<std::uint8_t, N>*>(winners)[i] = winner;
  }
};

// Over the input.
struct MaxPoolGradient {
  PackedGrid grid;
  Window window;
  Plane in, out;
  const void* output_gradient = nullptr;
  void* input_gradient = nullptr;
  const std::uint8_t* winners = nullptr;

  // The outputs whose windows hold position `padded`.
  PACELINE_HOST_DEVICE Interval covering(int padded, int outputs) const {
    const int begin = padded < window.size ? 0 : (padded - window.size) / window.stride + 1;
    return clipped(begin, padded / window.stride + 1, outputs);
  }

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const Plane::Coordinates here = in.coordinates_of(i);
    const int down = here.y + window.padding;
    const int across = here.x + window.padding;
    const Interval rows = covering(down, out.height);
    const Interval columns = covering(across, out.width);
    Pack<float, N> sum{};
    for (int y = rows.begin; y < rows.end; ++y) {
      for (int x = columns.begin; x < columns.end; ++x) {
        const int own = (down - y * window.stride) * window.size + across - x * window.stride;
        const auto winner = load<std::uint8_t, N>(winners, out.at(here, y, x));
        const auto gradient = load<T, N>(output_gradient, out.at(here, y, x));
        PACELINE_UNROLL
        for (int lane = 0; lane < N; ++lane) {
          if (winner.lane[lane] == own) sum.lane[lane] += gradient[lane];
        }
      }
    }
    store<T, N>(input_gradient, i, [&](int lane) { return sum[lane]; });
  }
};

// Adaptive, in either direction: the grid covers `target`. An input lies in an output's interval
// exactly when that output lies in the input's, so only the divisor differs.
struct AveragePool {
  PackedGrid grid;
  Plane source, target;
  const void* from = nullptr;
  void* to = nullptr;
  bool backward = false;

  // Part `index` of `parts`, along a side of `length`.
  PACELINE_HOST_DEVICE static Interval part(int index, int parts, int length) {
    return {index * length / parts, ((index + 1) * length + parts - 1) / parts};
  }

  PACELINE_HOST_DEVICE static float share(int y, int x, const Plane& out, const Plane& in) {
    const Interval rows = part(y, out.height, in.height);
    const Interval columns = part(x, out.width, in.width);
    return 1 / static_cast<float>((rows.end - rows.begin) * (columns.end - columns.begin));
  }

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const Plane::Coordinates here = target.coordinates_of(i);
    const Interval rows = part(here.y, target.height, source.height);
    const Interval columns = part(here.x, target.width, source.width);
    const float own_share = share(here.y, here.x, target, source);
    Pack<float, N> sum{};
    for (int y = rows.begin; y < rows.end; ++y) {
      for (int x = columns.begin; x < columns.end; ++x) {
        const float factor = backward ? share(y, x, source, target) : own_share;
        const auto values = load<T, N>(from, source.at(here, y, x));
        PACELINE_UNROLL
        for (int lane = 0; lane < N; ++lane) sum.lane[lane] += factor * values[lane];
      }
    }
    store<T, N>(to, i, [&](int lane) { return sum[lane]; });
  }
};

// Forward, or backward if there is an output gradient. The size is odd.
struct ResponseNorm {
  Grid grid;
  LocalResponseNorm operation;
  int channels = 1;
  const void* input = nullptr;
  const void* output_gradient = nullptr;
  void* result = nullptr;

  PACELINE_HOST_DEVICE Interval around(int channel) const {
    return clipped(channel - operation.size / 2, channel + operation.size / 2 + 1, channels);
  }

  // `pixel` is the index of its first channel.
  template <typename T>
  PACELINE_HOST_DEVICE float base(Index pixel, int channel) const {
    const Interval near = around(channel);
    float squares = 0;
    for (int c = near.begin; c < near.end; ++c) {
      const float x = read<T>(input, pixel + c);
      squares += x * x;
    }
    return operation.k + operation.alpha / static_cast<float>(operation.size) * squares;
  }

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const auto channel = static_cast<int>(i % channels);
    const Index pixel = i - channel;
    const float x = read<T>(input, i);
    const float factor = powf(base<T>(pixel, channel), -operation.beta);
    if (output_gradient == nullptr) return write<T>(result, i, x * factor);
    const Interval near = around(channel);
    float pull = 0;
    for (int c = near.begin; c < near.end; ++c) {
      pull += read<T>(output_gradient, pixel + c) * read<T>(input, pixel + c) *
              powf(base<T>(pixel, c), -operation.beta - 1);
    }
    const float strength =
        2 * operation.alpha * operation.beta / static_cast<float>(operation.size);
    write<T>(result, i, read<T>(output_gradient, i) * factor - strength * x * pull);
  }
};

}  // namespace paceline::cuda::kernels
