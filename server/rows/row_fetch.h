#pragma once

#include "common/protocol/packet.h"
#include "proto/tables.pb.h"
#include "server/rows/table_contents.h"

namespace paceline {

// Its ids and its array have been checked.
Packet<wire::RowAnswer> answer_row_fetch(const TableContents& table, const wire::RowFetch& fetch);

}  // namespace paceline
