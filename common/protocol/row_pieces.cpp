#include "common/protocol/row_pieces.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_conversion.h"

namespace paceline {

Packet<wire::RowChange> ChangeCutter::next() {
  if (rest_.ids.empty()) return {terms_, {}};
  const std::size_t width = rest_.values.size() / rest_.ids.size();
  const std::size_t rows = std::min(rest_.ids.size(), rows_per_piece(width));
  Packet<wire::RowChange> piece{.payloads = {{rest_.values.first(rows * width), owner_}}};
  if (rows == rest_.ids.size()) {
    piece.header = terms_;
  } else {
    piece.header.set_table(terms_.table());
    piece.header.set_more(true);
  }
  piece.header.mutable_ids()->Add(rest_.ids.data(), rest_.ids.data() + rows);
  rest_ = {rest_.ids.subspan(rows), rest_.values.subspan(rows * width)};
  return piece;
}

std::optional<WholeChange> ChangeAssembly::add(const wire::RowChange& piece,
                                               std::span<const Payload>& frames) {
  if (!piece.ids().empty()) {
    if (frames.empty()) fail("the frame of some rows is missing");
    const std::span<const float> values = frames.front().values;
    frames = frames.subspan(1);
    rows_.ids.insert(rows_.ids.end(), piece.ids().begin(), piece.ids().end());
    rows_.values.insert(rows_.values.end(), values.begin(), values.end());
  }
  if (piece.more()) return std::nullopt;
  WholeChange change{piece, std::exchange(rows_, {})};
  change.terms.clear_ids();
  return change;
}

}  // namespace paceline
