#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "common/table/row_order.h"
#include "server/rows/record.h"
#include "server/rows/record_map.h"

namespace paceline {

// Records, and their ids at hand.
struct RecordList {
  void add(std::uint64_t id, Record record) {
    ids.push_back(id);
    records.push_back(record);
  }

  std::vector<std::uint64_t> ids;
  std::vector<Record> records;
};

// Those of the partition whose stamps are above `since`, and at most `until`.
inline RecordList list_records(const RecordMap& map, std::uint32_t partition,
                               std::uint64_t since = 0,
                               std::uint64_t until = std::numeric_limits<std::uint64_t>::max()) {
  RecordList list;
  for (const RecordMap::Entry& entry : map.list(partition)) {
    if (since < entry.stamp && entry.stamp <= until) list.add(entry.id, map.at(entry));
  }
  return list;
}

inline std::vector<Record> in_row_order(const RecordList& list) {
  std::vector<Record> ordered;
  ordered.reserve(list.records.size());
  for (const std::uint32_t index : row_order_of(list.ids)) ordered.push_back(list.records[index]);
  return ordered;
}

// Calls `body` for each, when so much of it should be in the cache.
template <typename Body>
void for_each_prefetched(std::span<const Record> records, std::size_t body_words,
                         const Body& body) {
  constexpr std::size_t kAhead = 16;
  for (std::size_t i = 0; i < records.size(); ++i) {
    if (i + kAhead < records.size()) records[i + kAhead].prefetch(body_words);
    body(records[i]);
  }
}

}  // namespace paceline
