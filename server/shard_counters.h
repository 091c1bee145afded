#pragma once

#include <cstdint>
#include <span>

#include "proto/control.pb.h"
#include "server/shard_key.h"
#include "server/staleness.h"

namespace paceline {

// What a shard has done since the job began.
struct ShardCounters {
  std::uint64_t bytes_received = 0;  // as frames, so in their coding
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_shared = 0;
  std::uint64_t pushes = 0;         // to single chunks
  std::uint64_t chunks_pushed = 0;  // at least once
  StalenessCounters staleness;

  wire::ShardReport report(std::span<const ShardKey> keys) const;
  void account(wire::ServerAccount& account) const;
};

}  // namespace paceline
