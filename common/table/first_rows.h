#pragma once

#include <cstdint>
#include <span>

namespace paceline {

// The values of a row that has had no update. They follow from the seed and the id alone.
struct FirstRows {
  enum class Kind : std::uint8_t { kZeros, kNormal, kUniform };

  Kind kind = Kind::kZeros;
  float scale = 1;  // the deviation, or the bound either side of zero
  std::uint64_t seed = 0;

  bool operator==(const FirstRows&) const = default;
};

// Equal on every processor and in every release, since checkpoints leave such rows out.
void make_first_row(const FirstRows& first, std::uint64_t id, std::span<float> row);

}  // namespace paceline
