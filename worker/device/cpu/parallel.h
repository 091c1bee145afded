#pragma once

#include <omp.h>

#include <algorithm>
#include <cstddef>
#include <exception>

namespace paceline::cpu {

// Number `index` of the pieces that a range of indices is cut into.
struct Subrange {
  std::size_t index = 0;
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
};

// The number of threads of the calling stream.
inline std::size_t thread_count() { return static_cast<std::size_t>(omp_get_max_threads()); }

// Cuts [0, count) at multiples of `unit` into at most thread_count() subranges, and runs `work` on
// each in parallel. The cuts depend on nothing else.
template <typename Work>
void parallel_for(std::size_t count, std::size_t unit, const Work& work) {
  const std::size_t units = (count + unit - 1) / unit;
  const std::size_t ranges = std::min(thread_count(), units);
  if (ranges <= 1) {
    work(Subrange{0, 0, count});
    return;
  }
  std::exception_ptr failure;
  // ThreadSanitizer cannot see libgomp start and join its threads, so there they run in turn.
#ifndef __SANITIZE_THREAD__
#pragma omp parallel for schedule(static)
#endif
  for (std::size_t i = 0; i < ranges; ++i) {
    try {
      work(
          Subrange{i, units * i / ranges * unit, std::min(count, units * (i + 1) / ranges * unit)});
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Runs `work` on each of 0 to count - 1, in parallel.
template <typename Work>
void parallel_for_each(std::size_t count, const Work& work) {
  parallel_for(count, 1, [&](Subrange range) {
    for (std::size_t i = range.begin; i < range.end; ++i) work(i);
  });
}

}  // namespace paceline::cpu
