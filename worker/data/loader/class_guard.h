#pragma once

#include <cstdint>
#include <mutex>
#include <set>
#include <string_view>

#include "worker/data/dataset/dataset.h"

namespace paceline {

// Keeps a class from being lost by the skipping of its images, which may be few in the whole data
// set. Its verdict depends on the data alone, so every worker reaches the same. Any number of
// threads may use it at once.
class ClassGuard {
 public:
  // `dataset` outlives the guard.
  explicit ClassGuard(const Dataset& dataset) : dataset_(dataset) {}

  // Call it for a sample that is about to be skipped, with the reason. The first time for a class,
  // it decodes a few images from all over that class, and throws Error if most cannot be used.
  void check(std::uint64_t sample, std::string_view reason);

 private:
  const Dataset& dataset_;
  std::mutex mutex_;
  std::set<int> sound_labels_;
};

}  // namespace paceline
