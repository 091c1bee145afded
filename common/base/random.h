#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace paceline {

// Bits of `value`, thoroughly mixed (the SplitMix64 finaliser).
constexpr std::uint64_t scramble(std::uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9ULL;
  value = (value ^ (value >> 27)) * 0x94d049bb133111ebULL;
  return value ^ (value >> 31);
}

inline constexpr std::uint64_t kRandomStride = 0x9e3779b97f4a7c15ULL;

// The seed of the independent stream number `index` under `seed`.
constexpr std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t index) {
  return scramble(scramble(seed + kRandomStride) + (index + 1) * kRandomStride);
}

// A seeded generator. The standard library's distributions differ between implementations, and
// the members of a job must draw alike.
class Random {
 public:
  explicit constexpr Random(std::uint64_t seed) : state_(seed) {}

  constexpr std::uint64_t bits() { return scramble(state_ += kRandomStride); }

  // Uniform in [0, bound); `bound` is positive.
  constexpr std::uint64_t below(std::uint64_t bound) { return bits() % bound; }

  // Uniform in [0, 1).
  constexpr double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }

  constexpr double uniform(double low, double high) { return low + (high - low) * uniform(); }

  // Mean 0, deviation 1.
  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }

 private:
  std::uint64_t state_;
};

}  // namespace paceline
