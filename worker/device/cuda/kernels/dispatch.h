#pragma once

// Turns a kernel's run-time type and width into template arguments.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>
#include <variant>

#include "worker/device/cuda/kernels/launch.h"

namespace paceline::cuda {

// A kernel as a function of the thread's index. N is zero for a kernel that takes no packs, and T
// is void for one that has no type.
template <typename Work, typename T, int N>
struct Bound {
  Work kernel;

  PACELINE_HOST_DEVICE void operator()(Index thread) const {
    if constexpr (std::is_void_v<T>) {
      kernel.run(thread);
    } else if constexpr (N == 0) {
      kernel.template run<T>(thread);
    } else {
      kernel.template run<T, N>(thread);
    }
  }
};

template <typename Work>
concept Typed = requires(const Work& kernel) {
  kernel.grid;
};

// Calls `start(threads, function)`, or `start(reduction)`.
template <typename Start>
struct Dispatch {
  Start start;

  template <typename Work>
  void operator()(const Work& kernel) const {
    if constexpr (!Typed<Work>) {
      start(kernel.threads, Bound<Work, void, 0>{kernel});
    } else if (kernel.grid.type == DType::kFloat16) {
      with_type<__half>(kernel);
    } else if (kernel.grid.type == DType::kBFloat16) {
      with_type<__nv_bfloat16>(kernel);
    } else {
      with_type<float>(kernel);
    }
  }

  template <typename T, typename Work>
  void with_type(const Work& kernel) const {
    if constexpr (std::is_same_v<decltype(kernel.grid), Grid>) {
      start(kernel.grid.threads, Bound<Work, T, 0>{kernel});
    } else if (kernel.grid.lanes == 1) {
      with_packs<T, 1>(kernel);
    } else {
      with_packs<T, kPackBytes / sizeof(T)>(kernel);
    }
  }

  template <typename T, int N, typename Work>
  void with_packs(const Work& kernel) const {
    if constexpr (std::is_same_v<decltype(kernel.grid), ReductionGrid>) {
      start(Reduction<Work, T, N>{kernel});
    } else {
      start(kernel.grid.threads, Bound<Work, T, N>{kernel});
    }
  }
};

}  // namespace paceline::cuda
