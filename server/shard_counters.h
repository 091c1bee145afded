#pragma once

#include <cstdint>
#include <span>

#include "proto/control.pb.h"
#include "server/shard_key.h"

namespace paceline {

// What a shard has done since the job began.
struct ShardCounters {
  std::uint64_t bytes_received = 0;  // as frames, so in their coding
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_shared = 0;
  std::uint64_t pushes = 0;           // to single chunks
  std::uint64_t chunks_pushed = 0;    // at least once
  std::uint64_t staleness_count = 0;  // pushes to single chunks whose staleness is known
  std::uint64_t staleness_sum = 0;
  std::uint64_t staleness_most = 0;

  void add_staleness(std::uint64_t staleness);
  wire::ShardReport report(std::span<const ShardKey> keys) const;
  void account(wire::ServerAccount& account) const;
};

}  // namespace paceline
