#pragma once

// Between records and the message RowStates.

#include <cstdint>
#include <span>
#include <vector>

#include "common/protocol/packet.h"
#include "proto/tables.pb.h"
#include "server/rows/record_lists.h"
#include "server/rows/table_contents.h"

namespace paceline {

// Copies of the rows and then the sightings, each in order of place. `layout` is that of the
// moment at which they were the table's.
std::vector<Packet<wire::RowStates>> pack_row_states(const TableContents& table,
                                                     const RowStateLayout& layout,
                                                     std::uint32_t partition,
                                                     const RecordList& rows,
                                                     const RecordList& sightings);

// The partition is one of the table's. Throws Error, without the table's name, before it changes
// anything.
void restore_row_states(TableContents& table, const wire::RowStates& states,
                        std::span<const Payload> frames);

}  // namespace paceline
