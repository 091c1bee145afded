#pragma once

// The records that fill a new backup with tables.

#include <cstdint>
#include <vector>

#include "server/log_entry.h"
#include "server/rows/stored_table.h"

namespace paceline {

// All of one partition, without a generation. `counts` say whose changes the table has had.
std::vector<LogEntry> copy_partition(const StoredTable& table, std::uint32_t key,
                                     std::uint32_t partition, wire::PushCounts counts);

// Throws Error for a record that does not fit the table.
void adopt_copy(const LogEntry& entry, StoredTable& table);

}  // namespace paceline
