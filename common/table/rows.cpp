#include "common/table/rows.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>

#include "common/base/error.h"
#include "common/table/row_kernels.h"
#include "common/table/row_order.h"

namespace paceline {
namespace {

// Numbers the ids as they first appear, into `numbers`, and returns them in that order. Unlike a
// general hash map, this never grows, and has no branch on whether an id is new.
std::vector<std::uint64_t> number_ids(std::span<const std::uint64_t> ids,
                                      std::span<std::int64_t> numbers) {
  // Collisions cost more than empty cells do, as long as those fit the cache.
  constexpr std::size_t kCachedCells = std::size_t{1} << 17;
  const std::size_t mask =
      std::bit_ceil(std::max(2 * ids.size(), std::min(8 * ids.size(), kCachedCells))) - 1;
  std::vector<std::uint32_t> cells(mask + 1);  // one more than a number; zero: empty
  // The id in hand comes first, so that an empty cell matches it.
  const auto seen = std::make_unique_for_overwrite<std::uint64_t[]>(ids.size() + 2);
  std::uint32_t next = 1;
  constexpr std::size_t kAhead = 16;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i + kAhead < ids.size()) __builtin_prefetch(&cells[place_of(ids[i + kAhead]) & mask]);
    const std::uint64_t id = ids[i];
    seen[0] = seen[next] = id;
    std::size_t cell = place_of(id) & mask;
    while (seen[cells[cell]] != id) cell = (cell + 1) & mask;
    const std::uint32_t is_new = cells[cell] == 0 ? 1 : 0;
    const std::uint32_t number = cells[cell] + is_new * next;
    cells[cell] = number;
    next += is_new;
    numbers[i] = number - 1;
  }
  return {&seen[1], &seen[next]};
}

}  // namespace

DistinctIds find_distinct(std::span<const std::uint64_t> ids) {
  constexpr std::size_t kMostIds = std::numeric_limits<std::int32_t>::max();
  if (ids.size() > kMostIds) {
    fail<UsageError>("{} ids are too many for one call, which takes {}", ids.size(), kMostIds);
  }
  DistinctIds distinct;
  distinct.positions.resize(ids.size());
  if (is_in_row_order(ids)) {
    distinct.ids.assign(ids.begin(), ids.end());
    std::iota(distinct.positions.begin(), distinct.positions.end(), 0);
    return distinct;
  }
  const std::vector<std::uint64_t> numbered = number_ids(ids, distinct.positions);
  const std::vector<std::uint32_t> order = row_order_of(numbered);
  std::vector<std::uint32_t> ranks(order.size());
  distinct.ids.resize(order.size());
  for (std::uint32_t rank = 0; rank < order.size(); ++rank) {
    ranks[order[rank]] = rank;
    distinct.ids[rank] = numbered[order[rank]];
  }
  for (std::int64_t& position : distinct.positions) position = ranks[position];
  return distinct;
}

Rows coalesce(std::span<const std::uint64_t> ids, std::span<const float> values,
              std::size_t width) {
  invariant(values.size() == ids.size() * width, "each id has one row");
  DistinctIds distinct = find_distinct(ids);
  std::vector<float> sums(distinct.ids.size() * width);
  add_rows(values, 1, distinct.positions, width, sums);
  return {std::move(distinct.ids), std::move(sums)};
}

Rows sum_rows(std::span<const WeightedRows> addends, std::size_t width, float divisor) {
  std::vector<std::uint64_t> ids;
  for (const WeightedRows& addend : addends) {
    invariant(addend.rows.values.size() == addend.rows.ids.size() * width, "each id has one row");
    ids.insert(ids.end(), addend.rows.ids.begin(), addend.rows.ids.end());
  }
  DistinctIds distinct = find_distinct(ids);
  std::vector<float> sums(distinct.ids.size() * width);
  std::span<const std::int64_t> positions = distinct.positions;
  for (const WeightedRows& addend : addends) {
    const std::size_t count = addend.rows.ids.size();
    add_rows(addend.rows.values, addend.weight, positions.first(count), width, sums);
    positions = positions.subspan(count);
  }
  if (divisor != 1) {
    for (float& sum : sums) sum /= divisor;
  }
  return {std::move(distinct.ids), std::move(sums)};
}

}  // namespace paceline
