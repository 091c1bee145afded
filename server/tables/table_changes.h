#pragma once

// What the workers' changes to a table come to. These throw Error, which names the table, and have
// then changed nothing.

#include <vector>

#include "common/base/thread_team.h"
#include "server/rows/stored_table.h"
#include "server/tables/table_turns.h"

namespace paceline {

// That it fits the table. One of a log may be neither a push nor a write, and then does nothing.
void check_change(const WholeChange& change, const StoredTable& table);

// One turn as one change: a write as it is, and pushes as their sum.
WholeChange combine(std::vector<WorkerChange> turn, const StoredTable& table, ThreadTeam& team);

}  // namespace paceline
