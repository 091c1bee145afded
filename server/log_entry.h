#pragma once

// The records of a shard's log that are about one chunk: writing them on a primary, and reading
// them on any copy. Reading throws Error for a record that does not fit the shard.

#include <cstdint>
#include <span>
#include <vector>

#include "common/protocol/packet.h"
#include "proto/replication.pb.h"
#include "server/rounds.h"
#include "server/shard_key.h"
#include "server/worker_table.h"

namespace paceline {

using LogEntry = Packet<wire::LogRecord>;

inline ChunkId chunk_of(const wire::ChunkChange& change) { return {change.key(), change.slot()}; }

// Returns the chunk that the entry changes.
ChunkId check_change(const LogEntry& entry, std::span<const ShardKey> keys);

void add_count(wire::PushCounts& counts, std::uint32_t rank, std::uint64_t pushes);

// Notes whose pushes the chunk has had, in a record of that generation. Appends the requests that
// waited for the record to `waiting`.
void adopt_counts(const wire::PushCounts& counts, std::uint64_t generation, ChunkId chunk,
                  Rounds& rounds, WorkerTable& workers, std::vector<RoundEntry*>& waiting);

// Without its generation.
LogEntry copy_chunk(ChunkId chunk, const ShardKey& key, Rounds& rounds, std::uint32_t ranks);

void adopt_copy(const LogEntry& entry, std::span<ShardKey> keys, Rounds& rounds,
                WorkerTable& workers);

}  // namespace paceline
