#pragma once

#include <cstring>
#include <deque>
#include <span>
#include <vector>

#include "server/rows/stored_table.h"
#include "tests/server/rows/plain_table.h"
#include "tests/support/catch.h"

namespace paceline {

using RowPieces = std::vector<Packet<wire::RowStates>>;

inline PlainRecords records_in(const RowPieces& pieces) {
  PlainRecords records;
  for (const auto& [header, frames] : pieces) {
    for (std::size_t i = 0; i < header.rows(); ++i) {
      std::uint64_t id = 0;
      std::memcpy(&id, &frames[0].values[2 * i], sizeof id);
      if (records.contains(id) || partition_of(id) != header.partition()) FAIL("a stray id " << id);
      PlainRecord& record = records[id];
      std::memcpy(&record.stamp, &frames[1].values[i], sizeof record.stamp);
      if (header.sightings()) {
        std::memcpy(&record.count, &frames[2].values[i], sizeof record.count);
        continue;
      }
      for (const Payload& frame : std::span(frames).subspan(2)) {
        const std::size_t width = frame.values.size() / header.rows();
        const std::span<const float> some = frame.values.subspan(i * width, width);
        record.numbers.insert(record.numbers.end(), some.begin(), some.end());
      }
    }
  }
  return records;
}

// All shards of a table.
class ShardedTable {
 public:
  ShardedTable(const TableSpec& spec, int count, int threads = 1) : team_(threads) {
    for (int i = 0; i < count; ++i) shards.emplace_back("users", 3, spec, partitions_of(i, count));
  }

  StoredTable& shard_with(std::uint32_t partition) {
    return shards[shard_of_partition(partition, static_cast<int>(shards.size()))];
  }

  void update(const Rows& gradient, const RowOptimizer& optimizer) {
    for (StoredTable& shard : shards) {
      shard.update(share_of(shard, gradient), to_wire(optimizer), team_);
    }
  }

  void write(const Rows& rows, const wire::RowWrite& write) {
    for (StoredTable& shard : shards) shard.write(share_of(shard, rows), write);
  }

  // Puts the rows that the shards choose in their places in `rows`. Returns which they were.
  std::vector<bool> fetch(wire::RowFetch fetch, Rows& rows, std::size_t width) {
    rows.values.resize(rows.ids.size() * width);
    std::vector<bool> chosen;
    for (const StoredTable& shard : shards) {
      const std::span<const std::uint64_t> ids = share_of(shard, rows).ids;
      fetch.mutable_ids()->Assign(ids.begin(), ids.end());
      const auto [answer, frames] = shard.fetch(fetch);
      std::span<const float> left = frames.empty() ? std::span<const float>() : frames[0].values;
      for (std::size_t i = 0; i < ids.size(); ++i) {
        const bool has = fetch.choice_case() == wire::RowFetch::CHOICE_NOT_SET ||
                         ((answer.chosen().at(i / 8) >> (i % 8)) & 1) != 0;
        chosen.push_back(has);
        if (!has) continue;
        if (left.size() < width) FAIL("an answer lacks rows");
        std::copy_n(left.begin(), width, &rows.values[(chosen.size() - 1) * width]);
        left = left.subspan(width);
      }
      if (!left.empty()) FAIL("an answer has rows to spare");
      answered_version = answer.version();
    }
    return chosen;
  }

  Rows scan(std::uint32_t most_rows) {
    Rows rows;
    for (StoredTable& shard : shards) {
      wire::RowScan scan;
      scan.set_most_rows(most_rows);
      for (bool more = true; more;) {
        const auto [answer, frames] = shard.scan(scan);
        rows.ids.insert(rows.ids.end(), answer.ids().begin(), answer.ids().end());
        for (const Payload& frame : frames) {
          rows.values.insert(rows.values.end(), frame.values.begin(), frame.values.end());
        }
        more = answer.ids().size() == static_cast<int>(most_rows);
        if (more) scan.set_first_place(place_of(rows.ids.back()) + 1);
      }
    }
    return rows;
  }

  PlainRecords records(std::span<const std::uint32_t> partitions) {
    PlainRecords all;
    for (const std::uint32_t p : partitions) all.merge(records_in(shard_with(p).copy(p)));
    return all;
  }

  std::uint64_t total(std::uint64_t (StoredTable::*measure)() const) const {
    std::uint64_t sum = 0;
    for (const StoredTable& shard : shards) sum += (shard.*measure)();
    return sum;
  }

  std::deque<StoredTable> shards;
  std::uint64_t answered_version = 0;

 private:
  static RowsView share_of(const StoredTable& shard, const Rows& rows) {
    const RowRun run = run_of(rows.ids, shard.partitions());
    const std::size_t width = rows.ids.empty() ? 0 : rows.values.size() / rows.ids.size();
    return {std::span(rows.ids).subspan(run.first, run.count),
            std::span(rows.values).subspan(run.first * width, run.count * width)};
  }

  ThreadTeam team_;
};

}  // namespace paceline
