#pragma once

#include <array>
#include <string>
#include <vector>

#include "worker/selftest/check.h"

namespace paceline::selftest {

// The number of rows with each status.
using StatusCounts = std::array<int, 4>;

// Writes the selftest's results to standard output, and flushes each.
struct RowPrinter {
  bool brief = false;  // without the rows that passed
  bool json = false;   // one object a line, in place of the table

  void heading(const std::vector<std::string>& devices, std::size_t checks) const;
  void row(const Check& check, const Outcome& outcome) const;
  void totals(const StatusCounts& counts) const;
};

}  // namespace paceline::selftest
