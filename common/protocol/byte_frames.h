#pragma once

// Bytes of any meaning, as the payloads of a message: whole chunks, and then the rest, padded with
// zeros to a whole word.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "common/protocol/packet.h"

namespace paceline {

// A copy. There is no frame for no bytes.
std::vector<Payload> to_frames(std::span<const std::byte> bytes);

// Whether `to_frames` would give frames of these sizes for so many bytes.
bool frames_hold(std::span<const Payload> frames, std::uint64_t bytes);

// `frames` hold as many bytes as there is room for.
void copy_from_frames(std::span<const Payload> frames, std::span<std::byte> bytes);

}  // namespace paceline
