#pragma once

// The frames of local steps, each for one chunk. Workers and servers share this arithmetic, which
// is why their copies of the shared weights stay equal.

#include <cstdint>
#include <optional>
#include <span>

#include "common/protocol/packet.h"
#include "common/tensor/codec.h"

namespace paceline {

// In any coding but 2bit. None if a value is not finite, or too large for the coding.
std::optional<Payload> code_frame(std::span<const float> values, Coding coding);

// What a frame stands for: the frame itself in float32, and otherwise `spare`, which it fills.
std::span<const float> frame_values(const Payload& frame, Coding coding, std::span<float> spare);

// difference = from - amount. It may be either. Returns whether all of it is finite.
bool subtract(std::span<const float> from, std::span<const float> amount,
              std::span<float> difference);

std::uint64_t checksum_of(std::span<const float> values);

}  // namespace paceline
