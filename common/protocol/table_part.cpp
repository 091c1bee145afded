#include "common/protocol/table_part.h"

#include "common/base/error.h"
#include "common/protocol/table_conversion.h"

namespace paceline {

std::vector<std::uint32_t> field_words(std::uint32_t width, StateShape state, bool sightings) {
  std::vector<std::uint32_t> words{2, 1, sightings ? 1 : width};
  if (!sightings) words.insert(words.end(), state.arrays, state.width);
  return words;
}

StateShape state_shape(const wire::TableState& state, std::uint32_t width) {
  return state.has_optimizer() ? state_shape(from_wire(state.optimizer()), width) : StateShape();
}

std::vector<Packet<wire::RowStates>> split_rows(const wire::TablePart& part,
                                                std::span<const Payload> frames,
                                                std::uint32_t width, StateShape state) {
  std::vector<Packet<wire::RowStates>> pieces;
  for (const wire::RowStates& rows : part.rows()) {
    if (rows.rows() == 0) continue;
    Packet<wire::RowStates>& piece = pieces.emplace_back(Packet<wire::RowStates>{rows, {}});
    for (const std::uint64_t words : field_words(width, state, rows.sightings())) {
      if (frames.empty() || frames.front().values.size() != words * rows.rows())
        fail("the frames of a table's rows have the wrong size");
      piece.payloads.push_back(frames.front());
      frames = frames.subspan(1);
    }
  }
  if (!frames.empty()) fail("a table's rows have too many frames");
  return pieces;
}

}  // namespace paceline
