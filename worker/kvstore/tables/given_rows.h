#pragma once

// From the ids and values that a program gives to the rows that travel. What is wrong with them
// throws UsageError, which names the table.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/table/rows.h"
#include "worker/kvstore/tables/row_copies.h"
#include "worker/kvstore/tables/table_info.h"

namespace paceline {

DistinctIds distinct_ids(const TableInfo& table, RowIds ids);

Rows pushed_rows(const TableInfo& table, std::span<const RowValues> parts, RowCopies& copies);

// The rows of a write, which are taken in pieces of bounded size.
struct WrittenRows {
  std::optional<RowIds> ids;  // none: all rows of the table
  TensorView values;
  std::uint32_t width = 0;

  // Of all pieces. It comes before the next two.
  void check(const TableInfo& table, RowCopies& copies) const;
  std::size_t pieces() const;  // at least one
  Rows piece(std::size_t index, RowCopies& copies) const;
};

// The changes in which to write a piece: at least one. Rows of one change are evicted together, so
// under a memory limit there are many, each with rows of all partitions.
std::vector<Rows> divide_write(const TableInfo& table, Rows piece);

// For a tensor that is to get all rows of the table.
void check_whole_output(const TableInfo& table, std::uint32_t width,
                        const MutableTensorView& output);

}  // namespace paceline
