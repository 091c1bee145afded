#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common/base/page_pool.h"
#include "worker/kvstore/exchange/transfer.h"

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

  // Staging arrays get pinned, and CUDA refuses a copy of an array that is pinned in part. So they
  // share no page with the caller's.
  enum class Use : std::uint8_t { kStaging, kCaller };

  std::span<float> allocate(std::size_t count, Use use) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(last_use_, use) != use) {
      const auto next = reinterpret_cast<std::uintptr_t>(pool_.allocate(0).data());
      pool_.allocate(round_up(next, static_cast<std::size_t>(::getpagesize())) - next);
    }
    return pool_.allocate_floats(count);
  }

  // Where `count` floats at `data` lie, if wholly in one segment.
  std::optional<SharedAddress> locate(const void* data, std::uint64_t count) const {
    const std::lock_guard lock(mutex_);
    for (std::uint32_t number = 0; number < segments_.size(); ++number) {
      const std::span<std::byte> segment = segments_[number];
      const std::uintptr_t offset =
          reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(segment.data());
      if (offset < segment.size() && count <= (segment.size() - offset) / sizeof(float)) {
        return SharedAddress{number, offset};
      }
    }
    return std::nullopt;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::span<std::byte>> segments_;
  PagePool pool_;
  Use last_use_ = Use::kStaging;
};

}  // namespace paceline
