#pragma once

#include <cstdint>

#include "common/base/thread_team.h"
#include "proto/tables.pb.h"

namespace paceline {

struct TableContents;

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

// Drops the oldest rows and sightings of each partition that is over its share of the memory limit,
// and gives memory back if much of it is unused. What has the table's version as its stamp stays.
void enforce_memory_limit(TableContents& table, ThreadTeam& team);

}  // namespace paceline
