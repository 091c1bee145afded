#include "worker/kvstore/exchange/row_sum_call.h"

#include <algorithm>
#include <array>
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

std::span<const std::uint64_t> RowSumCall::own_ids(const Shard& shard) const {
  const RowRun run = run_of(rows_.own->ids, shard.partitions);
  return rows_.own->view().ids.subspan(run.first, run.count);
}

std::span<const float> RowSumCall::own_values(std::span<const std::uint64_t> some_own_ids) const {
  const auto first = static_cast<std::size_t>(some_own_ids.data() - rows_.own->ids.data());
  return rows_.own->view().values.subspan(first * width_, some_own_ids.size() * width_);
}

Rows RowSumCall::only_own(std::span<const std::uint64_t> own,
                          std::span<const std::uint64_t> answered) const {
  Rows rows;
  auto other = answered.begin();
  for (const std::uint64_t& id : own) {
    while (other != answered.end() && place_of(*other) < place_of(id)) ++other;
    if (other != answered.end() && *other == id) continue;
    const std::span<const float> row = own_values({&id, 1});
    rows.ids.push_back(id);
    rows.values.insert(rows.values.end(), row.begin(), row.end());
  }
  return rows;
}

std::vector<Payload> RowSumCall::fill(int shard, std::uint64_t piece,
                                      wire::SummedRows& request) const {
  std::span<const std::uint64_t> ids = own_ids(shards_[shard]);
  if (piece > 0) {
    ids = in_round(ids, shards_[shard], piece);
  } else if (ids.size() > round_rows_) {
    request.set_left_out(ids.size() - round_rows_);
    request.set_cut(place_of(ids[round_rows_]));
    ids = ids.first(round_rows_);
  }
  request.mutable_ids()->Add(ids.begin(), ids.end());
  return frames_over(own_values(ids), rows_.own);
}

bool RowSumCall::take(int shard, std::uint64_t piece, const wire::SummedRows& answer,
                      std::span<const Payload> frames) {
  Shard& own = shards_[shard];
  if (piece == 0 && answer.left_out() > 0) {
    if (!own.partitions.contains(partition_at(answer.cut()))) return false;
    own.cut = answer.cut();
    own.pieces = (answer.left_out() - 1) / round_rows_ + 1;
  }
  Rows others{{answer.ids().begin(), answer.ids().end()}};
  const std::size_t count = others.ids.size();
  if (!frames_hold(frames, count * width_ * sizeof(float)) || !is_in_row_order(others.ids) ||
      run_of(others.ids, own.partitions).count != count ||
      in_round(others.ids, own, piece).size() != count || answer.divisor() == 0) {
    return false;
  }
  others.values.resize(count * width_);
  copy_from_frames(frames, std::as_writable_bytes(std::span(others.values)));
  // By the server's own arithmetic, so that the other workers have got the same bits.
  const Rows alone = only_own(in_round(own_ids(own), own, piece), others.ids);
  const Rows divided = sum_rows(std::array{WeightedRows{alone.view()}}, width_,
                                static_cast<float>(answer.divisor()));
  own.answers[piece] =
      sum_rows(std::array{WeightedRows{others.view()}, WeightedRows{divided.view()}}, width_);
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
      sum.values.insert(sum.values.end(), part.values.begin(), part.values.end());
    }
  }
  *rows_.sum = std::move(sum);
  return true;
}

}  // namespace paceline
