#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/base/mapping.h"
#include "worker/data/image/pixels.h"

namespace paceline {

// Memory that caches take from until it is used up, and never give back. Pages cost nothing until
// they are taken. Any number of threads may use it at once.
class CacheMemory {
 public:
  // Throws Error if the system refuses.
  explicit CacheMemory(std::uint64_t bytes) : memory_(Mapping::anonymous(bytes)), size_(bytes) {}

  bool has_room(std::uint64_t bytes) const { return bytes <= size_ - used_; }
  std::uint64_t size() const { return size_; }
  std::uint64_t used() const { return used_; }

  // Null if there is no room.
  std::uint8_t* take(std::uint64_t bytes);

 private:
  Mapping memory_;
  std::uint64_t size_;
  std::atomic<std::uint64_t> used_ = 0;
};

// Decoded images of one data set. The first to come are kept and none is evicted: under a fresh
// shuffle every epoch, no choice of images hits more often. Any number of threads may use it.
class ImageCache {
 public:
  // `memory` outlives the cache. Images are to have a shorter side of at most `side`; 0: any.
  ImageCache(CacheMemory& memory, std::uint64_t samples, int channels, int side)
      : memory_(memory), channels_(channels), side_(side), entries_(samples) {}

  // The size at which an image is kept.
  Size kept_size(Size stored) const;

  std::optional<Pixels> find(std::uint64_t sample) const;
  bool has_room(Size kept) const { return memory_.has_room(entry_bytes(kept)); }

  // Keeps a copy, if there is room.
  void insert(std::uint64_t sample, Pixels pixels);

 private:
  std::uint64_t entry_bytes(Size kept) const;

  CacheMemory& memory_;
  int channels_;
  int side_;
  std::vector<std::atomic<const std::uint8_t*>> entries_;  // each a Size and then the pixels
};

}  // namespace paceline
