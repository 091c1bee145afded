#include "common/protocol/byte_frames.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "common/protocol/chunk_layout.h"

namespace paceline {
namespace {

constexpr std::uint64_t words_for(std::uint64_t bytes) {
  return bytes / sizeof(float) + (bytes % sizeof(float) == 0 ? 0 : 1);
}

}  // namespace

std::vector<Payload> to_frames(std::span<const std::byte> bytes) {
  if (bytes.empty()) return {};
  const std::uint64_t words = words_for(bytes.size());
  const std::shared_ptr<float[]> memory(new float[words]);
  memory.get()[words - 1] = 0;
  std::memcpy(memory.get(), bytes.data(), bytes.size());
  return frames_over({memory.get(), words}, memory);
}

std::vector<Payload> frames_over(std::span<const float> words,
                                 const std::shared_ptr<const void>& owner) {
  std::vector<Payload> frames;
  for (std::uint64_t first = 0; first < words.size(); first += kChunkElements) {
    frames.push_back({words.subspan(first, std::min(kChunkElements, words.size() - first)), owner});
  }
  return frames;
}

bool frames_hold(std::span<const Payload> frames, std::uint64_t bytes) {
  std::uint64_t words = words_for(bytes);
  for (const Payload& frame : frames) {
    if (words == 0 || frame.values.size() != std::min(kChunkElements, words)) return false;
    words -= frame.values.size();
  }
  return words == 0;
}

void copy_from_frames(std::span<const Payload> frames, std::span<std::byte> bytes) {
  for (const Payload& frame : frames) {
    const std::size_t size = std::min(frame.values.size_bytes(), bytes.size());
    std::memcpy(bytes.data(), frame.values.data(), size);
    bytes = bytes.subspan(size);
  }
}

}  // namespace paceline
