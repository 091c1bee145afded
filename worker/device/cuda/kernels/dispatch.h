#pragma once

// Turns a job's run-time type and width into template arguments.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>
#include <variant>

#include "worker/device/cuda/launch.h"

namespace paceline::cuda {

// A job as a function of the thread's index. N is zero for a job that takes no packs, and T is void
// for one that has no type.
template <typename Work, typename T, int N>
struct Bound {
  Work job;

  PACELINE_HOST_DEVICE void operator()(Index thread) const {
    if constexpr (std::is_void_v<T>) {
      job.run(thread);
    } else if constexpr (N == 0) {
      job.template run<T>(thread);
    } else {
      job.template run<T, N>(thread);
    }
  }
};

template <typename Work>
concept Typed = requires(const Work& job) {
  job.grid;
};

// Calls `start(threads, function)`, or `start(reduction)`.
template <typename Start>
struct Dispatch {
  Start start;

  template <typename Work>
  void operator()(const Work& job) const {
    if constexpr (!Typed<Work>) {
      start(job.threads, Bound<Work, void, 0>{job});
    } else if (job.grid.type == DType::kFloat16) {
      with_type<__half>(job);
    } else if (job.grid.type == DType::kBFloat16) {
      with_type<__nv_bfloat16>(job);
    } else {
      with_type<float>(job);
    }
  }

  template <typename T, typename Work>
  void with_type(const Work& job) const {
    if constexpr (std::is_same_v<decltype(job.grid), Grid>) {
      start(job.grid.threads, Bound<Work, T, 0>{job});
    } else if (job.grid.lanes == 1) {
      with_packs<T, 1>(job);
    } else {
      with_packs<T, kPackBytes / sizeof(T)>(job);
    }
  }

  template <typename T, int N, typename Work>
  void with_packs(const Work& job) const {
    if constexpr (std::is_same_v<decltype(job.grid), ReductionGrid>) {
      start(Reduction<Work, T, N>{job});
    } else {
      start(job.grid.threads, Bound<Work, T, N>{job});
    }
  }
};

}  // namespace paceline::cuda
