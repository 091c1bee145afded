#pragma once

// An all-reduce or a broadcast opens with one round at one server, in which the workers' calls are
// compared. That round also carries the values, unless they are those of a large broadcast. These
// follow in pieces, each of which is a round of its own, and the servers take turns. An all-reduce
// of rows opens at every server instead.

#include <cstdint>
#include <string>

#include "common/protocol/chunk_layout.h"
#include "proto/exchange.pb.h"

namespace paceline {

inline constexpr std::uint64_t kMostOpeningBytes = std::uint64_t{1} << 20;
inline constexpr std::uint64_t kBroadcastPieceBytes = std::uint64_t{256} << 10;

// They are numbered from 1.
constexpr std::uint64_t count_pieces(std::uint64_t bytes) {
  return bytes / kBroadcastPieceBytes + (bytes % kBroadcastPieceBytes == 0 ? 0 : 1);
}

// The bytes that a round is about. For the opening round, 0, that is all of them.
constexpr Extent piece_extent(std::uint64_t bytes, std::uint64_t piece) {
  if (piece == 0) return {0, bytes};
  const std::uint64_t offset = (piece - 1) * kBroadcastPieceBytes;
  return {offset, std::min(kBroadcastPieceBytes, bytes - offset)};
}

// Such as "all-reduce 'counters'".
std::string name_of(const wire::Collective& call);

// What all workers must agree on, such as "asks for the sum of 3 int64 values".
std::string describe(const wire::Collective& call);

}  // namespace paceline
