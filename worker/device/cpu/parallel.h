#pragma once

#include <omp.h>

#include <algorithm>
#include <cstddef>
#include <exception>

namespace paceline::cpu {

struct Part {
  std::size_t index = 0;
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const { return end - begin; }
};

// The number of threads of the calling stream.
inline std::size_t part_count() { return static_cast<std::size_t>(omp_get_max_threads()); }

// Cuts [0, count) at multiples of `unit` into at most part_count() parts, and runs `work` on each
// in parallel. The cuts depend on nothing else.
template <typename Work>
void for_each_part(std::size_t count, std::size_t unit, const Work& work) {
  const std::size_t units = (count + unit - 1) / unit;
  const std::size_t parts = std::min(part_count(), units);
  if (parts <= 1) {
    work(Part{0, 0, count});
    return;
  }
  std::exception_ptr failure;
  // ThreadSanitizer cannot see libgomp start and join its threads, so there the parts run in turn.
#ifndef __SANITIZE_THREAD__
#pragma omp parallel for schedule(static)
#endif
  for (std::size_t i = 0; i < parts; ++i) {
    try {
      work(Part{i, units * i / parts * unit, std::min(count, units * (i + 1) / parts * unit)});
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Runs `work` on each of 0 to count - 1, in parallel.
template <typename Work>
void for_each_index(std::size_t count, const Work& work) {
  for_each_part(count, 1, [&](Part part) {
    for (std::size_t i = part.begin; i < part.end; ++i) work(i);
  });
}

}  // namespace paceline::cpu
