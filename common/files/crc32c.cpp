#include "common/files/crc32c.h"

#include <isa-l/crc.h>

#include <algorithm>
#include <bit>

namespace paceline {

std::uint32_t crc32c(std::span<const std::byte> bytes) {
  constexpr std::size_t kPieceBytes = std::size_t{1} << 30;  // ISA-L takes a length as an int
  auto* start = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
  std::uint32_t sum = ~0U;
  for (std::size_t at = 0; at < bytes.size(); at += kPieceBytes)
    sum = crc32_iscsi(start + at, static_cast<int>(std::min(kPieceBytes, bytes.size() - at)), sum);
  return ~sum;
}

std::uint32_t masked_crc32c(std::span<const std::byte> bytes) {
  return std::rotr(crc32c(bytes), 15) + 0xA282EAD8;
}

}  // namespace paceline
