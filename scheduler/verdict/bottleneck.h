#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace paceline::verdict {

// What a stretch of a step went to. All but kCopies can be a job's bottleneck.
enum class Cause : std::uint8_t {
  kCompute,
  kCopies,
  kRead,
  kDecode,
  kNetwork,
  kServer,
  kCheckpoint,
  kStraggler
};

inline constexpr std::array kCauses{Cause::kCompute,    Cause::kCopies,   Cause::kRead,
                                    Cause::kDecode,     Cause::kNetwork,  Cause::kServer,
                                    Cause::kCheckpoint, Cause::kStraggler};

inline const char* name_of(Cause cause) {
  constexpr std::array kNames{"compute", "copies", "read",       "decode",
                              "network", "server", "checkpoint", "straggler"};
  return kNames[static_cast<std::size_t>(cause)];
}

// A number for each cause.
class ByCause {
 public:
  double& operator[](Cause cause) { return values_[static_cast<std::size_t>(cause)]; }
  double operator[](Cause cause) const { return values_[static_cast<std::size_t>(cause)]; }

 private:
  std::array<double, kCauses.size()> values_{};
};

}  // namespace paceline::verdict
