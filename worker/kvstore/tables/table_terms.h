#pragma once

// From the settings that a program gives for a table to their messages. What is wrong with them
// throws UsageError, which names the table.

#include <cstdint>
#include <string>

#include "common/protocol/table_conversion.h"
#include "worker/kvstore/tables/table_info.h"

namespace paceline {

wire::Key declaration_of(const TableInit& init);

// A push with no optimizer of its own or of its table's has the store's, `of_store`.
wire::RowChange push_terms(const TableInfo& table, const RowPush& push, const Optimizer& of_store,
                           bool async);

wire::RowWrite restart_terms(const std::string& table, const FirstRows& first);

struct StateArray {
  wire::RowArray array = wire::ROW_STATE_0;
  std::uint32_t width = 0;
  wire::RowOptimizer optimizer;
};

StateArray state_array(const TableInfo& table, int array, const RowOptimizer& optimizer);

}  // namespace paceline
