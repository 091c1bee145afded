#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/protocol/packet.h"
#include "proto/tables.pb.h"
#include "server/rows/record.h"
#include "server/rows/table_contents.h"

namespace paceline {

// Lists a table's rows in order of place. It remembers the order of the partition in which a scan
// stopped, as the next one will go on from there.
class RowScanner {
 public:
  Packet<wire::RowAnswer> scan(const TableContents& table, const wire::RowScan& scan);

  // Must come between any change to the table and the next scan.
  void forget();

  std::uint64_t bytes() const { return rows_.capacity() * sizeof(Record); }

 private:
  std::optional<std::uint32_t> partition_;
  std::vector<Record> rows_;
};

}  // namespace paceline
