#include "worker/data/loader/data_order.h"

#include <algorithm>
#include <bit>

#include "common/base/error.h"
#include "common/base/random.h"

namespace paceline {
namespace {

// Streams under the user's seed, far from the small numbers that other users of it take.
constexpr std::uint64_t kOrderStream = 0xDA7A'0000'0001;
constexpr std::uint64_t kSampleStream = 0xDA7A'0000'0002;

// A Feistel network on fewer bits is visibly uneven.
constexpr int kMinHalfBits = 4;

}  // namespace

EpochPermutation::EpochPermutation(std::uint64_t size, std::uint64_t seed, std::uint64_t epoch)
    : size_(size),
      half_bits_(std::max(kMinHalfBits, (static_cast<int>(std::bit_width(size - 1)) + 1) / 2)) {
  Random random(derive_seed(derive_seed(seed, kOrderStream), epoch));
  for (std::uint64_t& key : round_keys_) key = random.bits();
}

// A Feistel network permutes the numbers below a power of four. Applying it again until the value
// is below the size (cycle walking) narrows that to a permutation of the data set.
std::uint64_t EpochPermutation::operator[](std::uint64_t position) const {
  invariant(position < size_, "a position lies beyond the epoch");
  const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
  std::uint64_t value = position;
  do {
    std::uint64_t left = value >> half_bits_;
    std::uint64_t right = value & mask;
    for (const std::uint64_t key : round_keys_) {
      left = std::exchange(right, left ^ (scramble(right + key) & mask));
    }
    value = left << half_bits_ | right;
  } while (value >= size_);
  return value;
}

std::uint64_t sample_seed(std::uint64_t seed, std::uint64_t epoch, std::uint64_t sample) {
  return derive_seed(derive_seed(derive_seed(seed, kSampleStream), epoch), sample);
}

}  // namespace paceline
