#pragma once

// Each of our own GPU kernels is a struct of arguments, with the work of one thread as a function
// for both host and device. Threads meet only between the phases of a reduction, so loops on the
// host run a kernel exactly as a GPU would, and the order of every sum is fixed.

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "common/tensor/dtype.h"
#include "common/tensor/update_rule.h"

#ifdef __CUDA_ARCH__
#define PACELINE_UNROLL _Pragma("unroll")
#define PACELINE_UNROLL_8 _Pragma("unroll 8")
#else
#define PACELINE_UNROLL
#define PACELINE_UNROLL_8
#endif

namespace paceline::cuda {

// No array has 2^31 elements, which is cuDNN's limit too. Division is far cheaper in 32 bits.
using Index = std::uint32_t;
inline constexpr std::size_t kMostElements = (std::size_t{1} << 31) - 1;

inline constexpr std::size_t kPackBytes = 16;

// A kernel with a `Grid` has run<T>(thread), where T is the element of `type`. One with a
// `PackedGrid` has run<T, N>(thread), where each access takes N neighbouring elements.
struct Grid {
  Index threads = 0;
  DType type = DType::kFloat32;
};

struct PackedGrid {
  Index threads = 0;
  DType type = DType::kFloat32;
  Index lanes = 1;  // N: one, or as many as fill kPackBytes
};

// For aligned arrays whose rows have `width` elements.
constexpr Index lanes_for(DType type, std::size_t width) {
  const std::size_t full = kPackBytes / size_of(type);
  return width % full == 0 ? static_cast<Index>(full) : 1;
}

// One thread for each pack of `count` elements, in rows of `width`.
constexpr PackedGrid over_packs(DType type, std::size_t count, std::size_t width) {
  const Index lanes = lanes_for(type, width);
  return {static_cast<Index>(count / lanes), type, lanes};
}

template <typename T, int N>
struct alignas(sizeof(T) * N < kPackBytes ? sizeof(T) * N : kPackBytes) Pack {
  T lane[N];

  PACELINE_HOST_DEVICE float operator[](int i) const { return static_cast<float>(lane[i]); }
  PACELINE_HOST_DEVICE void set(int i, float value) { lane[i] = static_cast<T>(value); }
};

// `index` counts packs.
template <typename T, int N>
PACELINE_HOST_DEVICE Pack<T, N> load(const void* array, Index index) {
  return static_cast<const Pack<T, N>*>(array)[index];
}

// Stores the pack whose lane i is `value(i)`.
template <typename T, int N, typename Value>
PACELINE_HOST_DEVICE void store(void* array, Index index, const Value& value) {
  Pack<T, N> pack;
  PACELINE_UNROLL
  for (int i = 0; i < N; ++i) pack.set(i, value(i));
  static_cast<Pack<T, N>*>(array)[index] = pack;
}

template <typename T>
PACELINE_HOST_DEVICE float read(const void* array, Index index) {
  return static_cast<float>(static_cast<const T*>(array)[index]);
}

template <typename T>
PACELINE_HOST_DEVICE void write(void* array, Index index, float value) {
  static_cast<T*>(array)[index] = static_cast<T>(value);
}

// Lets a NaN through, so that it is noticed.
PACELINE_HOST_DEVICE inline float rectify(float value) { return value < 0 ? 0 : value; }

}  // namespace paceline::cuda
