#pragma once

// Kernels that treat each element by itself.

#include "common/base/random.h"
#include "worker/device/cuda/kernels/grid.h"

namespace paceline::cuda::kernels {

// See Stream::sum. More terms than fit take several kernels, each resuming from the total so far.
struct Sum {
  static constexpr int kMostTerms = 8;

  Grid grid;
  const void* terms[kMostTerms] = {};
  int count = 0;
  bool resumes = false;
  float factor = 1;
  float* total = nullptr;

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index i) const {
    float sum = read<T>(terms[0], i);
    if (resumes) sum += total[i];
    PACELINE_UNROLL
    for (int term = 1; term < kMostTerms; ++term) {
      if (term < count) sum += read<T>(terms[term], i);
    }
    total[i] = sum * factor;
  }
};

// Copies rows into rows of another width or type. The grid covers `to`, and a pack may span rows.
// Columns that `from` lacks count as zero. Each side holds the grid's type, or float32 if wide.
struct Repack {
  PackedGrid grid;
  const void* from = nullptr;
  void* to = nullptr;
  Index from_width = 1;  // in elements
  Index to_width = 1;
  bool from_wide = false;
  bool to_wide = false;
  bool accumulates = false;
  std::uint32_t* too_large = nullptr;  // see Stream::narrow

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index i) const {
    Pack<float, N> values{};
    if (from_width == to_width) {
      add<T>(from, from_wide, i, values);
    } else {
      Index row = i * N / to_width;
      Index column = i * N % to_width;
      PACELINE_UNROLL
      for (int lane = 0; lane < N; ++lane) {
        if (const Index at = row * from_width + column; column < from_width) {
          values.lane[lane] += from_wide ? read<float>(from, at) : read<T>(from, at);
        }
        if (++column == to_width) {
          column = 0;
          ++row;
        }
      }
    }
    if (accumulates) add<T>(to, to_wide, i, values);
    if (too_large != nullptr) {
      PACELINE_UNROLL
      for (int lane = 0; lane < N; ++lane) {
        if (overflows_float16(values[lane])) *too_large = 1;
      }
    }
    const auto value = [&](int lane) { return values[lane]; };
    if (to_wide) {
      store<float, N>(to, i, value);
    } else {
      store<T, N>(to, i, value);
    }
  }

  template <typename T, int N>
  PACELINE_HOST_DEVICE static void add(const void* array, bool wide, Index i, Pack<float, N>& sum) {
    const auto add_pack = [&](const auto& pack) {
      PACELINE_UNROLL
      for (int lane = 0; lane < N; ++lane) sum.lane[lane] += pack[lane];
    };
    if (wide) {
      add_pack(load<float, N>(array, i));
    } else {
      add_pack(load<T, N>(array, i));
    }
  }
};

// Uniform in [-1, 1).
struct FillRandom {
  Grid grid;
  void* values = nullptr;
  std::uint64_t seed = 0;

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const auto bits = static_cast<std::uint32_t>(derive_seed(seed, i) >> 40);
    write<T>(values, i, static_cast<float>(bits) * 0x1p-23F - 1);
  }
};

struct Normalize {
  PackedGrid grid;
  const std::uint8_t* images = nullptr;
  const float* scale = nullptr;  // by channel
  const float* shift = nullptr;
  Index channels = 1;
  void* output = nullptr;

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const auto pixels = load<std::uint8_t, N>(images, i);
    Index channel = i * N % channels;
    store<T, N>(output, i, [&](int lane) {
      const float value = fmaf(pixels[lane], scale[channel], shift[channel]);
      if (++channel == channels) channel = 0;
      return value;
    });
  }
};

struct Add {
  PackedGrid grid;
  const void* input = nullptr;
  const void* addend = nullptr;
  void* output = nullptr;

  template <typename T, int N>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const auto a = load<T, N>(input, i);
    const auto b = load<T, N>(addend, i);
    store<T, N>(output, i, [&](int lane) { return a[lane] + b[lane]; });
  }
};

// Draws the numbers that the CPU device draws, by jumping to each element's place in the stream.
struct Dropout {
  Grid grid;
  const void* from = nullptr;
  void* to = nullptr;
  const std::uint64_t* sample_seeds = nullptr;
  std::uint64_t salt = 0;
  Index sample_size = 1;
  float rate = 0;

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const std::uint64_t seed = derive_seed(sample_seeds[i / sample_size], salt);
    const bool kept = Random(seed + i % sample_size * kRandomStride).uniform() >= rate;
    write<T>(to, i, kept ? read<T>(from, i) * (1 / (1 - rate)) : 0);
  }
};

}  // namespace paceline::cuda::kernels
