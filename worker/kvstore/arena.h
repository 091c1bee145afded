#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common/page_pool.h"
#include "worker/kvstore/transfer.h"

namespace paceline {

// A store's host memory, in numbered segments. Any thread may call.
class Arena {
 public:
  using Source = std::function<Mapping(std::uint32_t number, std::size_t bytes)>;

  explicit Arena(Source source)
      : pool_([this, source = std::move(source)](std::size_t bytes) {
          Mapping mapping = source(static_cast<std::uint32_t>(segments_.size()), bytes);
          segments_.push_back(mapping.bytes());
          return mapping;
        }) {}

  std::span<float> allocate(std::size_t count) {
    const std::lock_guard lock(mutex_);
    return pool_.allocate_floats(count);
  }

  // Where `count` floats at `data` lie, if wholly in one segment.
  std::optional<Place> locate(const void* data, std::uint64_t count) const {
    const std::lock_guard lock(mutex_);
    for (std::uint32_t number = 0; number < segments_.size(); ++number) {
      const std::span<std::byte> segment = segments_[number];
      const std::uintptr_t offset =
          reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(segment.data());
      if (offset < segment.size() && count <= (segment.size() - offset) / sizeof(float)) {
        return Place{number, offset};
      }
    }
    return std::nullopt;
  }

  // Segments from number `first` on.
  std::vector<std::span<std::byte>> segments_from(std::size_t first) const {
    const std::lock_guard lock(mutex_);
    return {segments_.begin() + static_cast<std::ptrdiff_t>(first), segments_.end()};
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::span<std::byte>> segments_;
  PagePool pool_;
};

}  // namespace paceline
