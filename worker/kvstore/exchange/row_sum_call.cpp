#include "worker/kvstore/exchange/row_sum_call.h"

#include <algorithm>
#include <utility>

#include "common/protocol/byte_frames.h"

namespace paceline {

RowSumCall::RowSumCall(RowsToSum rows, std::size_t width, int shards)
    : rows_(std::move(rows)),
      width_(width),
      round_rows_(std::max<std::uint64_t>(
          rows_.round_bytes / (sizeof(std::uint64_t) + width * sizeof(float)), 1)) {
  for (int shard = 0; shard < shards; ++shard) shards_.push_back({partitions_of(shard, shards)});
}

std::span<const std::uint64_t> RowSumCall::in_round(std::span<const std::uint64_t> ids,
                                                    const Shard& shard, std::uint64_t piece) {
  if (shard.pieces == 0) return ids;
  // The end of the last partition wraps to zero, and the difference is right all the same.
  const std::uint64_t stride = (first_place_of(shard.partitions.end) - shard.cut) / shard.pieces;
  const auto after = [&](std::uint64_t round) {
    return round == shard.pieces
               ? ids.end()
               : std::ranges::lower_bound(ids, shard.cut + round * stride, {}, place_of);
  };
  return {piece == 0 ? ids.begin() : after(piece - 1), after(piece)};
}

std::vector<Payload> RowSumCall::fill(int shard, std::uint64_t piece,
                                      wire::SummedRows& request) const {
  const RowsView own = rows_.own->view();
  const RowRun run = run_of(own.ids, shards_[shard].partitions);
  std::span<const std::uint64_t> ids = own.ids.subspan(run.first, run.count);
  if (piece > 0) {
    ids = in_round(ids, shards_[shard], piece);
  } else if (ids.size() > round_rows_) {
    request.set_left_out(ids.size() - round_rows_);
    request.set_cut(place_of(ids[round_rows_]));
    ids = ids.first(round_rows_);
  }
  request.mutable_ids()->Add(ids.begin(), ids.end());
  const auto first = static_cast<std::size_t>(ids.data() - own.ids.data());
  return frames_over(own.values.subspan(first * width_, ids.size() * width_), rows_.own);
}

bool RowSumCall::take(int shard, std::uint64_t piece, const wire::SummedRows& answer,
                      std::span<const Payload> frames) {
  Shard& own = shards_[shard];
  if (piece == 0 && answer.left_out() > 0) {
    if (!own.partitions.contains(partition_at(answer.cut()))) return false;
    own.cut = answer.cut();
    own.pieces = (answer.left_out() - 1) / round_rows_ + 1;
  }
  Part part{{answer.ids().begin(), answer.ids().end()}, {frames.begin(), frames.end()}};
  const std::size_t count = part.ids.size();
  if (!frames_hold(frames, count * width_ * sizeof(float)) || !is_in_row_order(part.ids) ||
      run_of(part.ids, own.partitions).count != count ||
      in_round(part.ids, own, piece).size() != count) {
    return false;
  }
  own.answers[piece] = std::move(part);
  return true;
}

std::optional<std::uint64_t> RowSumCall::next_piece(int shard) {
  Shard& own = shards_[shard];
  if (own.queued == own.pieces || own.queued + 1 >= own.answers.size() + kWindowPieces) return {};
  return ++own.queued;
}

bool RowSumCall::finish() {
  const auto is_open = [](const Shard& shard) { return shard.answers.size() <= shard.pieces; };
  if (std::ranges::any_of(shards_, is_open)) return false;
  Rows sum;
  for (const Shard& shard : shards_) {
    for (const auto& [piece, part] : shard.answers) {
      sum.ids.insert(sum.ids.end(), part.ids.begin(), part.ids.end());
    }
  }
  sum.values.reserve(sum.ids.size() * width_);
  for (const Shard& shard : shards_) {
    for (const auto& [piece, part] : shard.answers) {
      for (const Payload& frame : part.frames) {
        sum.values.insert(sum.values.end(), frame.values.begin(), frame.values.end());
      }
    }
  }
  *rows_.sum = std::move(sum);
  return true;
}

}  // namespace paceline
