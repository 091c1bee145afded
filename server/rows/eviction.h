#pragma once

#include <cstdint>

#include "proto/tables.pb.h"

namespace paceline {

// wire::Evictions, in a quarter of the memory.
struct Eviction {
  std::uint32_t horizon = 0;
  std::uint32_t version = 0;
};

inline wire::Evictions to_wire(const Eviction& eviction) {
  wire::Evictions message;
  message.set_horizon(eviction.horizon);
  message.set_version(eviction.version);
  return message;
}

}  // namespace paceline
