#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/table/row_order.h"
#include "server/rows/record.h"

namespace paceline {

// A snapshot's copies of the records that have changed or gone since its version. A change raises a
// record's stamp above that version, so none is copied twice. Threads may work on different
// partitions at once.
class KeptRecords {
 public:
  KeptRecords(PartitionRange partitions, std::uint32_t version, std::size_t body_words);

  std::size_t body_words() const { return words_ - Record::kHeadWords; }

  // Copies it, unless it is newer than the snapshot or its partition is closed.
  void keep(Record record);

  // A closed partition needs nothing more from the table.
  bool is_closed(std::uint32_t partition) const;
  void close(std::uint32_t partition);
  // Closes it, and frees its copies.
  void release(std::uint32_t partition);

  // Those with a stamp above `since`. They are valid until the next call that is not const.
  std::vector<Record> list(std::uint32_t partition, std::uint64_t since) const;

  std::uint64_t bytes() const { return bytes_; }

 private:
  struct Copies {
    std::vector<float> words;
    bool closed = false;
    bool released = false;
  };

  Copies& copies_of(std::uint32_t partition);

  std::uint32_t first_partition_;
  std::uint32_t version_;
  std::size_t words_;
  std::vector<std::unique_ptr<Copies>> partitions_;  // null until needed
  std::atomic<std::uint64_t> bytes_ = 0;
};

}  // namespace paceline
