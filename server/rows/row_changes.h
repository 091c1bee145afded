#pragma once

// The two kinds of change to a table. Their arguments have been checked.

#include "common/base/thread_team.h"
#include "common/table/rows.h"
#include "proto/tables.pb.h"
#include "server/rows/table_contents.h"

namespace paceline {

void apply_row_update(TableContents& table, const RowsView& gradient,
                      const wire::RowOptimizer& optimizer, ThreadTeam& team);

void apply_row_write(TableContents& table, const RowsView& rows, const wire::RowWrite& write);

}  // namespace paceline
