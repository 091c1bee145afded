#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/table/row_order.h"
#include "server/rows/kept_records.h"
#include "server/rows/record.h"
#include "server/rows/record_slabs.h"

namespace paceline {

// A table's rows, or its sightings, by id. Each partition has a hash set of 32-bit slots, so that
// growth rehashes a thousandth at a time. Snapshots get their copies before a record changes.
// Records stay where they are until `compact` or `resize_bodies`.
class RecordMap {
 public:
  // Calls with lists of ids take this many at most, which stay in the cache from one to the next.
  static constexpr std::size_t kBatch = 256;

  struct Entry {
    std::uint64_t id;
    std::uint32_t stamp;
    RecordSlabs::Slot slot;
  };

  RecordMap(PartitionRange partitions, std::size_t body_words);
  ~RecordMap();

  std::size_t body_words() const { return slabs_.body_words(); }
  std::uint64_t size() const { return slabs_.size(); }
  std::uint64_t bytes() const;

  // Threads may make the calls of this group at once, for different partitions.

  std::size_t size(std::uint32_t partition) const;
  // Null for an id without a record. It prefetches `wanted_words` of each body.
  void find(std::span<const std::uint64_t> ids, std::span<Record> found,
            std::size_t wanted_words) const;
  // In no certain order.
  std::vector<Entry> list(std::uint32_t partition) const;
  Record at(const Entry& entry) const { return slabs_.at(entry.slot); }

  // Ids that have no record get one, whose body is unset. `reserve` must have made room.
  void insert(std::span<const std::uint64_t> ids, std::uint32_t stamp, std::span<Record> made);
  // Comes before each change to a body.
  void touch(Record record, std::uint32_t stamp) {
    keep(record);
    record.set_stamp(stamp);
  }
  // Passes over ids that have no record.
  void erase(std::span<const std::uint64_t> ids);
  // Erases those with a stamp up to `horizon`, and returns their number. `entries` is its `list`.
  std::size_t erase_up_to(std::uint32_t partition, std::span<const Entry> entries,
                          std::uint32_t horizon);

  // The rest are for one thread.

  void reserve(std::size_t more);
  void clear(std::uint32_t partition);
  // Gives memory back, if much is unused.
  void compact();
  // All but the first `kept_words` of each body become unset.
  void resize_bodies(std::size_t body_words, std::size_t kept_words);

  void attach(KeptRecords& snapshot) { snapshots_.push_back(&snapshot); }
  void detach(KeptRecords& snapshot) { std::erase(snapshots_, &snapshot); }
  // Gives the snapshots all of the partition. It comes before a change that raises no stamps.
  void close_snapshots(std::uint32_t partition);

 private:
  class Index;

  Index* index_of(std::uint32_t partition) const {
    return indices_[partition - partitions_.first].get();
  }
  void keep(Record record) {
    for (KeptRecords* snapshot : snapshots_) snapshot->keep(record);
  }
  void close(KeptRecords& snapshot, std::uint32_t partition) const;

  PartitionRange partitions_;
  RecordSlabs slabs_;
  std::atomic<std::uint64_t> index_bytes_ = 0;
  std::vector<std::unique_ptr<Index>> indices_;  // by partition; null until needed
  std::vector<KeptRecords*> snapshots_;
};

// Calls `body(first, count)` for each batch of `total` ids.
template <typename Body>
void for_each_batch(std::size_t total, const Body& body) {
  for (std::size_t first = 0; first < total; first += RecordMap::kBatch) {
    body(first, std::min(RecordMap::kBatch, total - first));
  }
}

}  // namespace paceline
