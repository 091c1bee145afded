#include "server/replication_log.h"

#include <vector>

#include "tests/support/catch.h"

namespace paceline::test {
namespace {

// A log with one new backup, whose link takes a record at a time.
class LogOfTableFill {
 public:
  static constexpr std::uint32_t kBackup = 1;

  LogOfTableFill() { log.add_backup(kBackup, ReplicationLog::Fill{.lacks_rows = true}); }

  // As the tables do whenever the shard works. Returns how many there have been.
  int add_copies() {
    for (; log.has_room_for_rows(kBackup); ++copies_) {
      LogEntry copy = full_entry();
      copy.header.mutable_table_copy();
      log.add_rows(kBackup, std::move(copy));
    }
    return copies_;
  }

  wire::LogRecord deliver() {
    const wire::LogRecords message = log.next_message(kBackup, kChunkElements).value().header;
    REQUIRE(message.records_size() == 1);
    log.on_applied(kBackup, 1);
    return message.records(0);
  }

  LogEntry full_entry() const { return {.payloads = {chunk_}}; }

  ReplicationLog log;

 private:
  Payload chunk_ = copy_payload(std::vector<float>(kChunkElements));
  int copies_ = 0;
};

TEST_CASE("changes of dense keys share the link with the copies of a table") {
  LogOfTableFill fill;
  constexpr int kMessages = 40;
  for (int count = 0; count < kMessages; ++count) {
    LogEntry change = fill.full_entry();
    change.header.mutable_change();
    fill.log.offer(0, std::move(change));
  }
  int changes = 0;
  for (int count = 0; count < kMessages; ++count) {
    fill.add_copies();
    changes += fill.deliver().has_change() ? 1 : 0;
  }
  CHECK(changes >= kMessages / 2);
  CHECK(changes < kMessages);
}

TEST_CASE("a change of a table, and the end of a fill, follow all earlier copies") {
  const auto last = GENERATE(wire::LogRecord::kTableChange, wire::LogRecord::kRestoredTable,
                             wire::LogRecord::kFillEnd);
  LogOfTableFill fill;
  const int copies = fill.add_copies();
  LogEntry change = fill.full_entry();
  if (last == wire::LogRecord::kTableChange) change.header.mutable_table_change();
  if (last == wire::LogRecord::kRestoredTable) change.header.mutable_restored_table();
  if (last == wire::LogRecord::kFillEnd) {
    fill.log.end_rows(LogOfTableFill::kBackup);
  } else {
    fill.log.append(std::move(change));
  }
  for (int count = 0; count < copies; ++count) REQUIRE(fill.deliver().has_table_copy());
  CHECK(fill.deliver().body_case() == last);
}

}  // namespace
}  // namespace paceline::test
