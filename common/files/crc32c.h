#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace paceline {

// The Castagnoli checksum.
std::uint32_t crc32c(std::span<const std::byte> bytes);

// As TFRecord files and TensorBoard's event files store it.
std::uint32_t masked_crc32c(std::span<const std::byte> bytes);

}  // namespace paceline
