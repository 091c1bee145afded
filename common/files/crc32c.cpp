#include "common/files/crc32c.h"

#include <isa-l/crc.h>

#include <bit>

#include "common/base/error.h"

namespace paceline {

std::uint32_t crc32c(std::span<const std::byte> bytes) {
  invariant(std::in_range<int>(bytes.size()), "a checksum covers less than 2 GiB");
  auto* start = reinterpret_cast<unsigned char*>(const_cast<std::byte*>(bytes.data()));
  return ~crc32_iscsi(start, static_cast<int>(bytes.size()), ~0U);
}

std::uint32_t masked_crc32c(std::span<const std::byte> bytes) {
  return std::rotr(crc32c(bytes), 15) + 0xA282EAD8;
}

}  // namespace paceline
