#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace paceline {

// The Castagnoli checksum, by the processor's instruction where it has one.
std::uint32_t crc32c(std::span<const std::byte> bytes);

// The same without that instruction.
std::uint32_t portable_crc32c(std::span<const std::byte> bytes);

// As TFRecord files and TensorBoard's event files store it.
std::uint32_t masked_crc32c(std::span<const std::byte> bytes);

}  // namespace paceline
