#include "common/table/rows.h"

#include <algorithm>
#include <map>
#include <vector>

#include "common/base/random.h"
#include "common/table/row_order.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

using SumsByPlace = std::map<std::uint64_t, std::pair<std::uint64_t, std::vector<float>>>;

std::vector<std::uint64_t> ids_with_repeats(Random& random, std::size_t count) {
  const std::uint64_t kinds = 1 + random.below(2 * count + 1);
  std::vector<std::uint64_t> ids(count);
  for (std::uint64_t& id : ids) id = random.below(kinds) - 2;  // with the two greatest
  return ids;
}

std::vector<float> some_numbers(Random& random, std::size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.uniform(-1, 1));
  return values;
}

void add_plainly(SumsByPlace& sums, const RowsView& rows, float weight, std::size_t width) {
  for (std::size_t row = 0; row < rows.ids.size(); ++row) {
    auto& [id, sum] = sums[place_of(rows.ids[row])];
    id = rows.ids[row];
    sum.resize(width);
    for (std::size_t i = 0; i < width; ++i) {
      const volatile float term = weight * rows.values[row * width + i];  // so it is not fused
      sum[i] += term;
    }
  }
}

bool holds_sums(const Rows& rows, const SumsByPlace& sums, float divisor) {
  Rows expected;
  for (const auto& [place, row] : sums) {
    expected.ids.push_back(row.first);
    for (const float sum : row.second) expected.values.push_back(sum / divisor);
  }
  return rows.ids == expected.ids && rows.values == expected.values;
}

TEST_CASE("places never change, since checkpoints rely on them") {
  // The first two are SplitMix64's first outputs from the seed 0.
  CHECK(place_of(0) == 0xe220a8397b1dcdaf);
  CHECK(place_of(kRandomStride) == 0x6e789e6aa1b965f4);
  CHECK(place_of(1) == 0x910a2dec89025cc1);
  CHECK(partition_of(0) == 904);
}

TEST_CASE("each partition lies on the one shard that lists it") {
  for (const int shards : {1, 2, 5, 7, 1024, 1500}) {
    std::uint32_t next = 0;
    for (int shard = 0; shard < shards; ++shard) {
      const PartitionRange range = partitions_of(shard, shards);
      REQUIRE(range.first == next);
      for (; next < range.end; ++next) REQUIRE(shard_of_partition(next, shards) == shard);
    }
    CHECK(next == kPartitions);
  }
}

TEST_CASE("distinct ids are in row order, and each position leads back to its id") {
  Random random(1);
  std::vector<std::vector<std::uint64_t>> lists;
  for (const std::size_t count : {0, 1, 2, 3, 17, 256, 5000}) {
    for (int again = 0; again < 5; ++again) lists.push_back(ids_with_repeats(random, count));
  }
  lists.push_back(find_distinct(lists.back()).ids);
  std::vector<std::uint64_t>& crowded = lists.emplace_back();
  for (std::uint64_t id = 0; crowded.size() < 400; ++id) {
    if (partition_of(id) % (kPartitions - 1) == 0) crowded.push_back(id);
  }
  for (const std::vector<std::uint64_t>& ids : lists) {
    const DistinctIds distinct = find_distinct(ids);
    CHECK(is_in_row_order(distinct.ids));
    std::vector<std::uint64_t> again;
    std::vector<bool> used(distinct.ids.size());
    for (const std::int64_t position : distinct.positions) {
      again.push_back(distinct.ids.at(position));
      used[position] = true;
    }
    CHECK(again == ids);
    CHECK(std::ranges::count(used, false) == 0);
  }
}

TEST_CASE("rows are summed in the order given, to the last bit") {
  Random random(2);
  for (int trial = 0; trial < 40; ++trial) {
    const std::size_t width = 1 + random.below(40);
    std::vector<Rows> parts(random.below(5));
    std::vector<WeightedRows> addends;
    SumsByPlace total;
    for (Rows& part : parts) {
      const std::vector<std::uint64_t> ids = ids_with_repeats(random, random.below(60));
      const std::vector<float> values = some_numbers(random, ids.size() * width);
      part = coalesce(ids, values, width);
      SumsByPlace sums;
      add_plainly(sums, {ids, values}, 1, width);
      CHECK(holds_sums(part, sums, 1));
      addends.push_back({part.view(), static_cast<float>(random.uniform(0, 3))});
      add_plainly(total, part.view(), addends.back().weight, width);
    }
    for (const float divisor : {1.0F, 3.0F}) {
      CHECK(holds_sums(sum_rows(addends, width, divisor), total, divisor));
    }
  }
}

}  // namespace
}  // namespace paceline
