#include "worker/kvstore/staging/chunk_states.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/protocol/checkpoint_part.h"

namespace paceline {
namespace {

// Empty beyond the key's end.
Extent extent_of(const KeyInfo& key, std::uint64_t chunk) {
  const std::uint64_t first = std::min(chunk * kChunkElements, key.count);
  return {first, std::min(kChunkElements, key.count - first)};
}

}  // namespace

void append_states(const KeyInfo& key, const wire::ChunkStates& header,
                   std::span<const Payload> arrays, std::vector<States>& packets) {
  for (std::uint32_t chunk = 0; chunk * kChunkElements < key.count; ++chunk) {
    if (chunk % kChunksPerCheckpointPart == 0) {
      packets.push_back({header, {}});
    } else {
      packets.back().header.MergeFrom(header);
    }
    States& packet = packets.back();
    packet.header.set_key(key.number);
    packet.header.set_arrays(static_cast<std::uint32_t>(arrays.size()));
    packet.header.add_chunks(chunk);
    const Extent extent = extent_of(key, chunk);
    for (const Payload& array : arrays) {
      packet.payloads.push_back({array.values.subspan(extent.offset, extent.count), array.owner});
    }
  }
}

void for_each_frame(const KeyInfo& key, const States& states,
                    const std::function<void(std::size_t array, std::uint64_t first,
                                             std::span<const float>)>& take) {
  const std::size_t arrays = states.header.arrays();
  const auto extent = [&](std::size_t frame) {
    return extent_of(key, states.header.chunks(static_cast<int>(frame / arrays)));
  };
  bool fits = states.payloads.size() == arrays * states.header.chunks_size();
  for (std::size_t frame = 0; fits && frame < states.payloads.size(); ++frame) {
    fits = states.payloads[frame].values.size() == extent(frame).count;
  }
  if (!fits) fail("the checkpoint's state of key '{}' does not fit it", key.name);
  for (std::size_t frame = 0; frame < states.payloads.size(); ++frame) {
    take(frame % arrays, extent(frame).offset, states.payloads[frame].values);
  }
}

}  // namespace paceline
