#include "common/tensor/block_codec.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "common/base/random.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

std::vector<std::uint8_t> bytes_in_blocks(const std::vector<float>& values, Coding coding) {
  std::vector<float> words(coded_words(coding, values.size()), 7);
  REQUIRE(encode_blocks(values, coding, words));
  std::vector<std::uint8_t> bytes(words.size() * sizeof(float));
  std::memcpy(bytes.data(), words.data(), bytes.size());
  return bytes;
}

std::vector<float> through_blocks(std::vector<float> values, Coding coding) {
  std::vector<float> words(coded_words(coding, values.size()));
  REQUIRE(encode_blocks(values, coding, words));
  decode_blocks(words, coding, values);
  return values;
}

TEST_CASE("int4 has a scale, and then the two halves of a block in each byte") {
  std::vector<float> values(66);
  values[0] = 14;
  values[1] = -5;  // a tie, which goes to the even multiple
  values[65] = 2.2F;
  std::vector<std::uint8_t> expected{0x00, 0x40, 0, 0, 0x8f, 0x96};
  expected.resize(4 + 64, 0x88);
  CHECK(bytes_in_blocks(values, Coding::kInt4) == expected);
}

TEST_CASE("blocks are within half a level, and equal on every instruction set") {
  const auto [coding, levels] =
      GENERATE(table<Coding, float>({{Coding::kInt8, 127}, {Coding::kInt4, 7}}));
  Random random(GENERATE(1, 2, 3));
  for (const std::size_t count : {1, 127, 128, 129, 300, 1000}) {
    std::vector<float> values(count);
    float size = 0;
    for (std::size_t i = 0; i < count; ++i) {
      if (i % kBlockElements == 0)
        size = std::ldexp(1.0F, static_cast<int>(random.below(200)) - 100);
      values[i] = random.below(9) == 0 ? 0 : size * static_cast<float>(random.normal());
    }
    const std::vector<float> carried = through_blocks(values, coding);
    std::size_t wrong = 0;
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t first = i - i % kBlockElements;
      float most = 0;
      for (std::size_t j = first; j < std::min(count, first + kBlockElements); ++j)
        most = std::max(most, std::abs(values[j]));
      const float allowed = values[i] == 0 ? 0 : 0.505F * most / levels;
      wrong += std::abs(carried[i] - values[i]) <= allowed ? 0 : 1;
    }
    CHECK(wrong == 0);
    const std::vector<std::uint8_t> bytes = bytes_in_blocks(values, coding);
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      CHECK(
          (bytes_in_blocks(values, coding) == bytes && through_blocks(values, coding) == carried));
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST_CASE("blocks refuse what is not finite, and carry the tiniest values as zeros") {
  using Limits = std::numeric_limits<float>;
  const Coding coding = GENERATE(Coding::kInt8, Coding::kInt4);
  std::vector<float> words(coded_words(coding, 200));
  for (const float poison : {Limits::quiet_NaN(), -Limits::infinity(), Limits::max()}) {
    for (const std::size_t at : {0, 127, 199}) {
      std::vector<float> values(200, 1);
      values[at] = poison;
      CHECK_FALSE(encode_blocks(values, coding, words));
    }
  }
  CHECK(through_blocks({Limits::denorm_min(), -Limits::min()}, coding) == std::vector<float>(2));
}

TEST_CASE("int8 and int4 are wire types only for local steps") {
  CHECK(parse_wire_type("int4") == Coding::kInt4);
  CHECK(parse_wire_type("bfloat16") == Coding::kBFloat16);
  CHECK_THROWS_WITH(parse_wire_type("2bit"), Says("int8 or int4"));
  CHECK_THROWS_WITH(parse_dtype("int8"), Says("Add --local-steps H"));
}

}  // namespace
}  // namespace paceline
