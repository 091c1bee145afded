#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace paceline {

inline constexpr std::uint64_t kChunkElements = 16384;  // 64 KiB of float32
inline constexpr std::uint64_t kMaxKeyElements = std::uint64_t{1} << 36;
inline constexpr std::uint64_t kMaxStoreElements = std::uint64_t{1} << 38;
inline constexpr std::size_t kMaxKeys = 100'000;

// A message takes chunks until the next would pass one of these. Small messages are what lets an
// urgent chunk overtake.
inline constexpr std::uint64_t kMessageElements = kChunkElements;
inline constexpr std::size_t kMessageChunks = 4096;

// A piece of a key, in elements.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t count = 0;

  bool operator==(const Extent&) const = default;
};

// Which server holds each chunk of each key. It only grows, and depends on nothing but the sizes
// and order of the keys, so every member works it out for itself.
class ChunkLayout {
 public:
  explicit ChunkLayout(int servers);

  // Shares the key's chunks out so that the servers' loads stay level, as one run of neighbours for
  // each, and returns the key's number. Throws Error beyond the limits above.
  std::uint32_t add_key(std::uint64_t elements);

  int servers() const { return static_cast<int>(loads_.size()); }
  std::uint32_t keys() const { return static_cast<std::uint32_t>(keys_.size()); }
  std::uint64_t elements(std::uint32_t key) const { return keys_[key].elements; }
  std::uint32_t chunks(std::uint32_t key) const;
  Extent extent(std::uint32_t key, std::uint32_t chunk) const;

  // In ascending order.
  std::span<const std::uint32_t> chunks_on(std::uint32_t key, int server) const {
    return keys_[key].chunks_by_server[server];
  }
  std::uint64_t elements_on(std::uint32_t key, int server) const;
  std::uint64_t load(int server) const { return loads_[server]; }  // elements

  // What a message to or from the server may hold on any link. Each message costs its hosts several
  // wake-ups, and an urgent chunk that waits for this much loses under 0.4% of a step's transfer.
  std::uint64_t bulk(int server) const { return std::min(load(server) / 256, 8 * kChunkElements); }

  std::uint64_t fingerprint() const { return fingerprint_; }

 private:
  struct Key {
    std::uint64_t elements = 0;
    std::vector<std::vector<std::uint32_t>> chunks_by_server;
  };

  std::vector<Key> keys_;
  std::vector<std::uint64_t> loads_;
  std::uint64_t elements_ = 0;
  std::uint64_t fingerprint_ = 0;
};

}  // namespace paceline
