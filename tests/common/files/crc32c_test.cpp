#include "common/files/crc32c.h"

#include <string_view>
#include <vector>

#include "common/base/mapping.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("CRC-32C gives the check values of its standard") {
  CHECK(crc32c({}) == 0);
  CHECK(crc32c(std::as_bytes(std::span(std::string_view("123456789")))) == 0xE3069283);
  CHECK(crc32c(std::vector(32, std::byte{0})) == 0x8A9136AA);
  CHECK(crc32c(std::vector(32, std::byte{0xFF})) == 0x62A8AB43);
}

TEST_CASE("CRC-32C covers more than 2 GiB as the index of a very large data set needs") {
  const Mapping zeros = Mapping::anonymous((std::size_t{2} << 30) + 3);
  zeros.bytes().front() = std::byte{1};
  zeros.bytes().back() = std::byte{2};
  CHECK(crc32c(zeros.bytes()) == 0x74199188);
}

}  // namespace
}  // namespace paceline
