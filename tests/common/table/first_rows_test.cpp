#include "common/table/first_rows.h"

#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <vector>

#include "common/base/random.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

std::vector<float> first_values(const FirstRows& first, std::size_t rows, std::size_t width) {
  std::vector<float> values(rows * width, 7);
  for (std::size_t id = 0; id < rows; ++id) {
    make_first_row(first, id, std::span(values).subspan(id * width, width));
  }
  return values;
}

std::uint64_t digest_of_bits(const std::vector<float>& values) {
  std::uint64_t digest = 0;
  for (const float value : values) digest = scramble(digest + std::bit_cast<std::uint32_t>(value));
  return digest;
}

TEST_CASE("first rows have the same bits on every instruction set and in every release") {
  const FirstRows normal{FirstRows::Kind::kNormal, 0.5F, 42};
  const FirstRows uniform{FirstRows::Kind::kUniform, 0.5F, 42};
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    CHECK(first_values(normal, 1, 3) == std::vector{0.590685F, 0.19722964F, -1.1028184F});
    CHECK(first_values(uniform, 1, 3) == std::vector{0.3869743F, -0.07868275F, 0.08311632F});
    CHECK(digest_of_bits(first_values(normal, 1000, 37)) == 0x53bb9c5420c87fce);
    CHECK(digest_of_bits(first_values(uniform, 1000, 37)) == 0x8563d62dcf0bd7bc);
  }
  hwy::SetSupportedTargetsForTest(0);
  CHECK(first_values({}, 2, 3) == std::vector<float>(6));
  CHECK(first_values({FirstRows::Kind::kNormal, 0.5F, 43}, 1, 3) != first_values(normal, 1, 3));
}

TEST_CASE("first rows follow their distribution, and their values are uncorrelated") {
  const auto kind = GENERATE(FirstRows::Kind::kNormal, FirstRows::Kind::kUniform);
  constexpr std::size_t kWidth = 32;
  std::vector<float> values = first_values({kind, 2, 5}, 2000, kWidth);
  const auto count = static_cast<double>(values.size());
  const double variance = kind == FirstRows::Kind::kNormal ? 4 : 4.0 / 3;
  // With itself, a neighbour, the other value of its pair, the next block and the next row.
  for (const std::size_t lag : {0, 1, 8, 16, 32}) {
    double products = 0;
    for (std::size_t i = lag; i < values.size(); ++i) products += values[i] * values[i - lag];
    CHECK(products / count / variance == Approx(lag == 0 ? 1 : 0).margin(5 / std::sqrt(count)));
  }
  // Kolmogorov and Smirnov's test, which a true sample fails once in a thousand.
  std::ranges::sort(values);
  double farthest = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double x = values[i] / 2;
    const double below =
        kind == FirstRows::Kind::kNormal ? std::erfc(-x / std::numbers::sqrt2) / 2 : (x + 1) / 2;
    farthest = std::max(farthest, std::abs(below - static_cast<double>(i) / count));
  }
  CHECK(farthest < 1.95 / std::sqrt(count));
}

}  // namespace
}  // namespace paceline
