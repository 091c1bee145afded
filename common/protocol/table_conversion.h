#pragma once

// Between the structs of common/table and their messages. Reading throws Error for a message that
// makes no sense.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "common/protocol/chunk_layout.h"
#include "common/table/first_rows.h"
#include "common/table/row_optimizer.h"
#include "common/table/table_spec.h"
#include "proto/keys.pb.h"
#include "proto/tables.pb.h"

namespace paceline {

wire::Table to_wire(const TableSpec& spec);
wire::FirstRows to_wire(const FirstRows& first);
wire::RowOptimizer to_wire(const RowOptimizer& optimizer);

TableSpec from_wire(const wire::Table& table);
FirstRows from_wire(const wire::FirstRows& first);
RowOptimizer from_wire(const wire::RowOptimizer& optimizer);

// The most rows in one piece of a change, a fetch, a scan or RowStates, whose frames are then no
// larger than a chunk.
constexpr std::size_t rows_per_piece(std::uint32_t width) {
  return std::clamp<std::size_t>(kChunkElements / width, 1, 4096);
}

}  // namespace paceline
