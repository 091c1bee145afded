#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace paceline::verdict {

// What a stretch of a step went to. All but kCopies can be a job's bottleneck.
enum class Bottleneck : std::uint8_t {
  kCompute,
  kCopies,
  kRead,
  kDecode,
  kNetwork,
  kServer,
  kCheckpoint,
  kStraggler
};

using enum Bottleneck;

inline constexpr std::array kBottlenecks{kCompute, kCopies, kRead,       kDecode,
                                         kNetwork, kServer, kCheckpoint, kStraggler};

inline const char* name_of(Bottleneck cause) {
  constexpr std::array kNames{"compute", "copies", "read",       "decode",
                              "network", "server", "checkpoint", "straggler"};
  return kNames[static_cast<std::size_t>(cause)];
}

// A number for each cause.
class ByBottleneck {
 public:
  double& operator[](Bottleneck cause) { return values_[static_cast<std::size_t>(cause)]; }
  double operator[](Bottleneck cause) const { return values_[static_cast<std::size_t>(cause)]; }

 private:
  std::array<double, kBottlenecks.size()> values_{};
};

}  // namespace paceline::verdict
