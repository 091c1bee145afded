#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "common/base/mapping.h"

namespace paceline {

// Hands out zeroed blocks, aligned to a cache line, from few large mappings. They live as long as
// the pool. For one thread at a time.
class PagePool {
 public:
  using Source = std::function<Mapping(std::size_t bytes)>;

  static constexpr std::size_t kAlignment = 64;

  explicit PagePool(Source source = Mapping::anonymous) : source_(std::move(source)) {}

  std::span<std::byte> allocate(std::size_t bytes) {
    constexpr std::size_t kSmallestSegment = std::size_t{32} << 20;
    const std::size_t padded = round_up(bytes, kAlignment);
    if (padded > free_.size()) {
      segments_.push_back(source_(round_up(std::max(padded, kSmallestSegment), kHugePageBytes)));
      free_ = segments_.back().bytes();
    }
    return std::exchange(free_, free_.subspan(padded)).first(bytes);
  }

  std::span<float> allocate_floats(std::size_t count) {
    return {reinterpret_cast<float*>(allocate(count * sizeof(float)).data()), count};
  }

 private:
  Source source_;
  std::vector<Mapping> segments_;
  std::span<std::byte> free_;
};

}  // namespace paceline
