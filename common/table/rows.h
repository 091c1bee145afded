#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace paceline {

// Distinct ids in the order of row_order.h, and equally many values for each, row after row.
struct RowsView {
  std::span<const std::uint64_t> ids;
  std::span<const float> values;
};

struct Rows {
  std::vector<std::uint64_t> ids;
  std::vector<float> values;

  RowsView view() const { return {ids, values}; }
};

// Ids as a program has them, which may repeat and come in any order.
struct DistinctIds {
  std::vector<std::uint64_t> ids;       // each once, and in order
  std::vector<std::int64_t> positions;  // for each of the program's: its index in `ids`
};

DistinctIds find_distinct(std::span<const std::uint64_t> ids);

// Sums the rows of equal ids, in the order given.
Rows coalesce(std::span<const std::uint64_t> ids, std::span<const float> values, std::size_t width);

struct WeightedRows {
  RowsView rows;
  float weight = 1;
};

// For each id of any addend: the sum of weight * row, in the order of the addends, over `divisor`.
// An id's result depends on no other id, and not on the processor.
Rows sum_rows(std::span<const WeightedRows> addends, std::size_t width, float divisor = 1);

}  // namespace paceline
