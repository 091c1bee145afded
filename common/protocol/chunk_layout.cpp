#include "common/protocol/chunk_layout.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/random.h"

namespace paceline {

ChunkLayout::ChunkLayout(int servers) : loads_(servers, 0) {
  invariant(servers > 0, "a layout needs a server");
}

std::uint32_t ChunkLayout::add_key(std::uint64_t elements) {
  if (elements > kMaxKeyElements) {
    fail("a key holds at most {} elements, not {}", kMaxKeyElements, elements);
  }
  if (keys_.size() == kMaxKeys) fail("a store holds at most {} keys", kMaxKeys);
  if (elements_ + elements > kMaxStoreElements) {
    fail("a store holds at most {} elements", kMaxStoreElements);
  }
  elements_ += elements;
  const std::uint32_t number = keys();
  Key& key = keys_.emplace_back();
  key.elements = elements;
  key.chunks_by_server.resize(loads_.size());
  fingerprint_ = derive_seed(fingerprint_, elements);
  std::vector<std::uint32_t> counts(loads_.size());
  std::size_t server = 0;
  for (std::uint32_t chunk = 0; chunk < chunks(number); ++chunk) {
    server = std::ranges::min_element(loads_) - loads_.begin();
    loads_[server] += extent(number, chunk).count;
    ++counts[server];
  }
  // The server that was counted the last chunk, which may be short, comes last.
  for (std::uint32_t chunk = 0; chunk < chunks(number);) {
    server = (server + 1) % loads_.size();
    for (const std::uint32_t end = chunk + counts[server]; chunk < end; ++chunk) {
      key.chunks_by_server[server].push_back(chunk);
      fingerprint_ = derive_seed(fingerprint_, server);
    }
  }
  return number;
}

std::uint32_t ChunkLayout::chunks(std::uint32_t key) const {
  return static_cast<std::uint32_t>((elements(key) + kChunkElements - 1) / kChunkElements);
}

Extent ChunkLayout::extent(std::uint32_t key, std::uint32_t chunk) const {
  const std::uint64_t offset = chunk * kChunkElements;
  return {offset, std::min(kChunkElements, elements(key) - offset)};
}

std::uint64_t ChunkLayout::elements_on(std::uint32_t key, int server) const {
  const auto held = chunks_on(key, server);
  // Only a key's last chunk can be short.
  return held.empty() ? 0 : (held.size() - 1) * kChunkElements + extent(key, held.back()).count;
}

}  // namespace paceline
