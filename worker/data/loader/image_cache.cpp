#include "worker/data/loader/image_cache.h"

#include <algorithm>
#include <cstring>

#include "worker/data/augment/augmentation.h"

namespace paceline {

std::uint8_t* CacheMemory::take(std::uint64_t bytes) {
  std::uint64_t start = used_;
  do {
    if (bytes > size_ - start) return nullptr;
  } while (!used_.compare_exchange_weak(start, start + bytes));
  return reinterpret_cast<std::uint8_t*>(memory_.bytes().data()) + start;
}

Size ImageCache::kept_size(Size stored) const {
  const bool shrinks = side_ > 0 && std::min(stored.width, stored.height) > side_;
  return shrinks ? with_shorter_side(stored, side_) : stored;
}

std::optional<Pixels> ImageCache::find(std::uint64_t sample) const {
  const std::uint8_t* entry = entries_[sample].load(std::memory_order_acquire);
  if (entry == nullptr) return std::nullopt;
  Size size;
  std::memcpy(&size, entry, sizeof(size));
  return Pixels::packed(entry + sizeof(size), size, channels_);
}

void ImageCache::insert(std::uint64_t sample, Pixels pixels) {
  const Size size{pixels.width, pixels.height};
  std::uint8_t* entry = find(sample) ? nullptr : memory_.take(entry_bytes(size));
  if (entry == nullptr) return;
  std::memcpy(entry, &size, sizeof(size));
  copy_pixels(pixels, MutablePixels::packed(entry + sizeof(size), size, channels_), false);
  entries_[sample].store(entry, std::memory_order_release);
}

std::uint64_t ImageCache::entry_bytes(Size kept) const {
  return sizeof(Size) + ImageShape{channels_, kept.height, kept.width}.size();
}

}  // namespace paceline
