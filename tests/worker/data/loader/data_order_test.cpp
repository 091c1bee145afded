#include "worker/data/loader/data_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "worker/range.h"

namespace paceline {
namespace {

std::vector<std::uint64_t> order_of(std::uint64_t size, std::uint64_t seed, std::uint64_t epoch) {
  const EpochPermutation permutation(size, seed, epoch);
  std::vector<std::uint64_t> samples(size);
  for (std::uint64_t i = 0; i < size; ++i) samples[i] = permutation[i];
  return samples;
}

TEST_CASE("an epoch holds every sample once") {
  for (const std::uint64_t size : {1, 2, 3, 7, 64, 255, 256, 257, 1021, 1024, 1025, 60'000}) {
    std::vector<std::uint64_t> samples = order_of(size, size, 3);
    std::sort(samples.begin(), samples.end());
    std::vector<std::uint64_t> all(size);
    std::iota(all.begin(), all.end(), 0);
    REQUIRE(samples == all);
  }
}

TEST_CASE("the order follows the seed and the epoch") {
  CHECK(order_of(100, 1, 2) == order_of(100, 1, 2));
  CHECK(order_of(100, 1, 2) != order_of(100, 1, 3));
  CHECK(order_of(100, 1, 2) != order_of(100, 2, 2));
  CHECK(order_of(100, 1, 2) != order_of(100, 2, 1));
}

TEST_CASE("the order reaches samples beyond 32 bits") {
  const std::uint64_t size = std::uint64_t{5} << 32;
  const EpochPermutation permutation(size, 1, 0);
  std::set<std::uint64_t> fifths;
  for (std::uint64_t i = 0; i < 200; ++i) fifths.insert(permutation[i] >> 32);
  CHECK(fifths == std::set<std::uint64_t>{0, 1, 2, 3, 4});
}

TEST_CASE("batches of a class-sorted file hold as many classes as under a true shuffle") {
  constexpr int kClasses = 500;
  constexpr int kPerClass = 128;
  constexpr int kBatch = 256;
  const std::vector<std::uint64_t> samples = order_of(std::uint64_t{kClasses} * kPerClass, 7, 0);
  double mean = 0;
  for (std::size_t begin = 0; begin < samples.size(); begin += kBatch) {
    std::set<std::uint64_t> classes;
    for (int i = 0; i < kBatch; ++i) classes.insert(samples[begin + i] / kPerClass);
    mean += static_cast<double>(classes.size() * kBatch) / static_cast<double>(samples.size());
  }
  double absent = 1;  // the chance that a batch misses a given class
  for (int i = 0; i < kBatch; ++i) absent *= 1 - 1.0 * kPerClass / (kClasses * kPerClass - i);
  CHECK(mean == Approx(kClasses * (1 - absent)).margin(1.5));
}

TEST_CASE("all orders of a small set are equally likely") {
  constexpr int kOrders = 24;
  constexpr int kEach = 200;
  std::multiset<std::vector<std::uint64_t>> seen;
  for (int epoch = 0; epoch < kOrders * kEach; ++epoch) seen.insert(order_of(4, 5, epoch));
  std::vector<std::uint64_t> order = {0, 1, 2, 3};
  double chi_square = 0;
  do {
    chi_square += std::pow(static_cast<double>(seen.count(order)) - kEach, 2) / kEach;
  } while (std::next_permutation(order.begin(), order.end()));
  CHECK(chi_square < 50);  // the 99.9th percentile for 23 degrees of freedom
}

TEST_CASE("slices cover their batch evenly and in order") {
  Random random(1);
  for (int round = 0; round < 300; ++round) {
    const std::uint64_t begin = random.below(std::uint64_t{1} << 40);
    const Range batch{begin, begin + random.below(40)};
    const int parts = 1 + static_cast<int>(random.below(12));
    std::uint64_t covered = begin;
    for (int part = 0; part < parts; ++part) {
      const Range slice = slice_of(batch, parts, part);
      REQUIRE(slice.begin == covered);
      REQUIRE(slice_of(batch, parts, 0).size() - slice.size() <= 1);
      covered = slice.end;
    }
    REQUIRE(covered == batch.end);
  }
}

}  // namespace
}  // namespace paceline
