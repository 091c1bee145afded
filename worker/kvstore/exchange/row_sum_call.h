#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/protocol/packet.h"
#include "common/table/row_order.h"
#include "common/table/rows.h"
#include "proto/exchange.pb.h"

namespace paceline {

struct RowsToSum {
  std::shared_ptr<const Rows> own;
  std::shared_ptr<Rows> sum;  // written once, as the call ends
  // The most that a worker sends in an opening round, and about that in a piece. Equal on all.
  std::uint64_t round_bytes = std::uint64_t{128} << 10;
};

// The rounds of one all-reduce of rows. Every shard has an opening round, piece 0, with as much of
// its run as fits. The answer tells all workers alike what is left, and they cut that into equal
// ranges of places. So a small sum takes one round trip, and a large one fills the link both ways.
class RowSumCall {
 public:
  // Of one shard at a time, which bounds its memory.
  static constexpr std::uint64_t kWindowPieces = 16;

  RowSumCall(RowsToSum rows, std::size_t width, int shards);

  // Gives the request its ids, and returns its frames.
  std::vector<Payload> fill(int shard, std::uint64_t piece, wire::SummedRows& request) const;

  // Once for each request. False if the answer does not fit it.
  [[nodiscard]] bool take(int shard, std::uint64_t piece, const wire::SummedRows& answer,
                          std::span<const Payload> frames);

  // One for which the window now has room.
  std::optional<std::uint64_t> next_piece(int shard);

  // If all rounds have been answered, it writes the sum and returns true.
  bool finish();

 private:
  struct Shard {
    PartitionRange partitions;
    std::uint64_t cut = 0;  // these two are known once it has opened
    std::uint64_t pieces = 0;
    std::uint64_t queued = 0;
    std::map<std::uint64_t, Rows> answers;  // by piece
  };

  // Those of `ids`, which lie in the shard, that belong to a round of a shard that has opened.
  static std::span<const std::uint64_t> in_round(std::span<const std::uint64_t> ids,
                                                 const Shard& shard, std::uint64_t piece);

  std::span<const std::uint64_t> own_ids(const Shard& shard) const;
  std::span<const float> own_values(std::span<const std::uint64_t> some_own_ids) const;
  // Of these of its own ids, the rows that the answer lacks.
  Rows only_own(std::span<const std::uint64_t> own, std::span<const std::uint64_t> answered) const;

  RowsToSum rows_;
  std::size_t width_;
  std::uint64_t round_rows_;
  std::vector<Shard> shards_;
};

}  // namespace paceline
