#include "worker/kvstore/tables/given_rows.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/table/memory_limit.h"
#include "common/table/row_order.h"
#include "common/tensor/update_kernels.h"
#include "worker/kvstore/staging/tensor_checks.h"

namespace paceline {
namespace {

// kMostCallsPerKey pieces of a write may be under way.
constexpr std::size_t kWrittenPieceElements = std::size_t{1} << 20;

constexpr std::size_t kChangesUnderLimit = 32;

void check_room(const TableInfo& table, std::uint64_t rows) {
  const std::uint64_t limit = table.spec.memory_limit;
  const std::uint64_t bytes = rows * nominal_row_bytes(table.spec.width);
  if (limit == 0 || bytes <= limit) return;
  fail<UsageError>(
      "the {} for table '{}' take {}, and its memory_limit is {}.\n  Raise the limit, or give it "
      "fewer rows.",
      format_count(rows, "row"), table.name, format_bytes(bytes), format_bytes(limit));
}

void check_row_ids(const TableInfo& table, RowIds ids) {
  if (!table.spec.rows) return;
  const std::uint64_t rows = *table.spec.rows;
  const auto wrong = std::ranges::find_if(
      ids, [rows](std::int64_t id) { return id < 0 || static_cast<std::uint64_t>(id) >= rows; });
  if (wrong == ids.end()) return;
  fail<UsageError>("table '{}' has no row {}: its ids are 0 to {}", table.name, *wrong, rows - 1);
}

void check_row_count(const TableInfo& table, std::uint64_t rows, std::uint32_t width,
                     const TensorView& values) {
  if (values.count % width != 0 || values.count / width != rows) {
    fail<UsageError>("a tensor for table '{}' has {}, which is not {} of width {}", table.name,
                     format_count(values.count, "element"), format_count(rows, "row"), width);
  }
  check_tensors(table.name, values.count, std::span(&values, 1));
}

std::uint64_t all_rows_of(const TableInfo& table) {
  if (!table.spec.rows)
    fail<UsageError>("table '{}' grows, so no tensor holds all of it. Name the ids.", table.name);
  return *table.spec.rows;
}

void check_finite_rows(const TableInfo& table, const RowsView& rows, const char* advice) {
  if (all_finite(rows.values)) return;
  const auto wrong = std::ranges::find_if(rows.values, [](float x) { return !std::isfinite(x); });
  const std::size_t width = rows.values.size() / rows.ids.size();
  const auto index = static_cast<std::size_t>(wrong - rows.values.begin());
  fail<UsageError>("the row for id {} of table '{}' holds {}, so nothing was sent.{}",
                   as_signed(rows.ids)[index / width], table.name,
                   std::isnan(*wrong) ? "a NaN" : "an infinity", advice);
}

std::size_t rows_per_written_piece(std::uint32_t width) { return kWrittenPieceElements / width; }

// In the order given.
Rows copy_piece(const WrittenRows& rows, std::size_t index, RowCopies& copies) {
  const std::size_t most = rows_per_written_piece(rows.width);
  const std::size_t first = index * most;
  const std::size_t count = std::min<std::size_t>(most, rows.values.count / rows.width - first);
  Rows piece{std::vector<std::uint64_t>(count), std::vector<float>(count * rows.width)};
  if (rows.ids) {
    std::ranges::copy(as_unsigned(rows.ids->subspan(first, count)), piece.ids.begin());
  } else {
    std::iota(piece.ids.begin(), piece.ids.end(), first);
  }
  copies.read(rows.values, first * rows.width, piece.values);
  return piece;
}

Rows in_row_order(Rows rows, std::uint32_t width) {
  if (is_in_row_order(rows.ids)) return rows;
  return coalesce(rows.ids, rows.values, width);
}

}  // namespace

DistinctIds distinct_ids(const TableInfo& table, RowIds ids) {
  check_row_ids(table, ids);
  return find_distinct(as_unsigned(ids));
}

Rows pushed_rows(const TableInfo& table, std::span<const RowValues> parts, RowCopies& copies) {
  const std::uint32_t width = table.spec.width;
  Rows rows;
  for (const auto& [ids, values] : parts) {
    check_row_count(table, ids.size(), width, values);
    check_row_ids(table, ids);
    rows.ids.insert(rows.ids.end(), ids.begin(), ids.end());
    rows.values.resize(rows.ids.size() * width);
    copies.read(values, 0, std::span(rows.values).last(values.count));
  }
  rows = in_row_order(std::move(rows), width);
  // Only now, since a sum may overflow.
  check_finite_rows(table, rows.view(),
                    "\n  If training diverged, lower the learning rate or lengthen the warm-up.");
  return rows;
}

void WrittenRows::check(const TableInfo& table, RowCopies& copies) const {
  check_row_count(table, ids ? ids->size() : all_rows_of(table), width, values);
  if (ids) {
    check_row_ids(table, *ids);
    check_room(table, ids->size());
    std::vector<std::int64_t> sorted(ids->begin(), ids->end());
    std::ranges::sort(sorted);
    if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
      fail<UsageError>("id {} of table '{}' is given two rows to hold", *twice, table.name);
  }
  for (std::size_t index = 0; index < pieces(); ++index)
    check_finite_rows(table, copy_piece(*this, index, copies).view(), "");
}

std::size_t WrittenRows::pieces() const {
  const std::size_t most = rows_per_written_piece(width);
  return std::max<std::size_t>((values.count / width + most - 1) / most, 1);
}

Rows WrittenRows::piece(std::size_t index, RowCopies& copies) const {
  return in_row_order(copy_piece(*this, index, copies), width);
}

std::vector<Rows> divide_write(const TableInfo& table, Rows piece) {
  std::vector<Rows> changes;
  if (table.spec.memory_limit == 0 || piece.ids.empty()) {
    changes.push_back(std::move(piece));
    return changes;
  }
  changes.resize(kChangesUnderLimit);
  const std::size_t width = piece.values.size() / piece.ids.size();
  for (std::size_t row = 0; row < piece.ids.size(); ++row) {
    Rows& change = changes[place_of(piece.ids[row]) % changes.size()];
    const std::span<const float> values = std::span(piece.values).subspan(row * width, width);
    change.ids.push_back(piece.ids[row]);
    change.values.insert(change.values.end(), values.begin(), values.end());
  }
  std::erase_if(changes, [](const Rows& change) { return change.ids.empty(); });
  return changes;
}

void check_whole_output(const TableInfo& table, std::uint32_t width,
                        const MutableTensorView& output) {
  check_row_count(table, all_rows_of(table), width, output);
}

}  // namespace paceline
