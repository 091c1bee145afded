#pragma once

// What a shard tells of its tables to others than its workers.

#include <vector>

#include "proto/control.pb.h"
#include "server/table_memory_watch.h"
#include "server/tables/table_rounds.h"

namespace paceline {

google::protobuf::RepeatedPtrField<wire::TableAccount> account_for_tables(const TableRounds& tables,
                                                                          int shard);

// The workers' pushes to the table that has had the most.
std::uint64_t most_table_pushes(const TableRounds& tables);

std::vector<TableSize> sizes_of_tables(const TableRounds& tables);

// Answers the scheduler's fetches and scans. Throws Error for one that makes no sense.
std::vector<Packet<wire::ToScheduler>> read_rows(TableRounds& tables,
                                                 const wire::TableRequests& requests);

}  // namespace paceline
