#pragma once

// The frames of a TablePart, by which rows reach a checkpoint and come back.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "common/protocol/checkpoint_part.h"
#include "common/protocol/chunk_layout.h"
#include "common/table/row_optimizer.h"
#include "proto/checkpoint.pb.h"

namespace paceline {

// A part is full with this many bytes.
inline constexpr std::uint64_t kTablePartBytes =
    kChunksPerCheckpointPart * kChunkElements * sizeof(float);

// The frames of a RowStates are its fields: ids, stamps, then values or counts, then state.
inline constexpr std::size_t kValuesField = 2;

// The 4-byte words that a row has in each field.
std::vector<std::uint32_t> field_words(std::uint32_t width, StateShape state, bool sightings);

// None before a table's first update. Throws Error for an optimizer that makes no sense.
StateShape state_shape(const wire::TableState& state, std::uint32_t width);

// Each RowStates with its fields. Throws Error unless the frames hold exactly those.
std::vector<Packet<wire::RowStates>> split_rows(const wire::TablePart& part,
                                                std::span<const Payload> frames,
                                                std::uint32_t width, StateShape state);

}  // namespace paceline
