#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/base/error_types.h"

namespace paceline {

// Raised whenever a released build could misread a message.
inline constexpr std::uint32_t kProtocolVersion = 6;

// The values of one chunk. They stay valid and unchanged while a copy of `owner` lives.
struct Payload {
  std::span<const float> values;
  std::shared_ptr<const void> owner;
  // A channel releases this once it has written the values. It keeps `owner` until they have
  // arrived, in case it must send them again.
  std::shared_ptr<const void> until_written = nullptr;
};

inline Payload copy_payload(std::span<const float> values) {
  auto copy = std::make_shared<std::vector<float>>(values.begin(), values.end());
  return {*copy, copy};
}

template <typename Header>
struct Packet {
  Header header;
  std::vector<Payload> payloads;
};

// A message that is malformed, out of turn or not from a member. It changed nothing, and can be
// dropped.
class StrayMessage : public Error {
 public:
  using Error::Error;
};

}  // namespace paceline
