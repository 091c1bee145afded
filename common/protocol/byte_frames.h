#pragma once

// Bytes of any meaning, as the payloads of a message: whole chunks, and then the rest, padded with
// zeros to a whole word.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/protocol/packet.h"

namespace paceline {

// A copy. There is no frame for no bytes.
std::vector<Payload> to_frames(std::span<const std::byte> bytes);

// The same frames, with no copy. `owner` keeps the words.
std::vector<Payload> frames_over(std::span<const float> words,
                                 const std::shared_ptr<const void>& owner);

// Whether `to_frames` would give frames of these sizes for so many bytes.
bool frames_hold(std::span<const Payload> frames, std::uint64_t bytes);

// `frames` hold at least as many bytes as there is room for.
void copy_from_frames(std::span<const Payload> frames, std::span<std::byte> bytes);

}  // namespace paceline
