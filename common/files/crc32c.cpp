#include "common/files/crc32c.h"

#include <bit>
#include <boost/crc.hpp>
#include <cstring>

namespace paceline {
namespace {

#ifdef __x86_64__
__attribute__((target("sse4.2"))) std::uint32_t by_instruction(std::span<const std::byte> bytes) {
  std::uint64_t wide = 0xFFFFFFFF;
  for (std::uint64_t word = 0; bytes.size() >= sizeof(word); bytes = bytes.subspan(sizeof(word))) {
    std::memcpy(&word, bytes.data(), sizeof(word));
    wide = __builtin_ia32_crc32di(wide, word);
  }
  auto sum = static_cast<std::uint32_t>(wide);
  for (const std::byte byte : bytes) {
    sum = __builtin_ia32_crc32qi(sum, static_cast<std::uint8_t>(byte));
  }
  return ~sum;
}
#endif

}  // namespace

std::uint32_t crc32c(std::span<const std::byte> bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) return by_instruction(bytes);
#endif
  return portable_crc32c(bytes);
}

std::uint32_t portable_crc32c(std::span<const std::byte> bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> sum;
  sum.process_bytes(bytes.data(), bytes.size());
  return sum.checksum();
}

std::uint32_t masked_crc32c(std::span<const std::byte> bytes) {
  return std::rotr(crc32c(bytes), 15) + 0xA282EAD8;
}

}  // namespace paceline
