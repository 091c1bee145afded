#include "server/tables/table_reports.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_conversion.h"

namespace paceline {

google::protobuf::RepeatedPtrField<wire::TableAccount> account_for_tables(const TableRounds& tables,
                                                                          int shard) {
  google::protobuf::RepeatedPtrField<wire::TableAccount> accounts;
  for (const auto& [key, table] : tables.stored()) {
    const TableTraffic& traffic = tables.traffic(key);
    wire::TableAccount& account = *accounts.Add();
    account.set_table(key);
    account.set_shard(shard);
    account.set_rows(table.rows());
    account.set_bytes(table.bytes());
    account.set_waiting(table.waiting());
    account.set_steps(table.state().steps());
    account.set_evictions(table.rows_evicted());
    account.set_rows_fetched(traffic.rows_fetched);
    account.set_rows_pushed(traffic.rows_pushed);
    account.set_bytes_received(traffic.bytes_received);
    account.set_bytes_sent(traffic.bytes_sent);
  }
  return accounts;
}

std::uint64_t most_table_pushes(const TableRounds& tables) {
  std::uint64_t most = 0;
  for (const auto& [key, table] : tables.stored())
    most = std::max(most, tables.traffic(key).pushes);
  return most;
}

std::vector<TableSize> sizes_of_tables(const TableRounds& tables) {
  std::vector<TableSize> sizes;
  for (const auto& [key, table] : tables.stored()) {
    const auto partitions = static_cast<double>(table.partitions().end - table.partitions().first);
    sizes.push_back({table.name(), to_wire(table.spec()), partitions / kPartitions, table.rows(),
                     table.bytes(), tables.traffic(key).pushes > 0});
  }
  return sizes;
}

std::vector<Packet<wire::ToScheduler>> read_rows(TableRounds& tables,
                                                 const wire::TableRequests& requests) {
  const auto table = [&](std::uint32_t key) -> StoredTable& {
    const auto found = tables.stored().find(key);
    if (found == tables.stored().end())
      fail("the scheduler asks for key {}, which is no table", key);
    return found->second;
  };
  std::vector<Packet<wire::ToScheduler>> packets;
  const auto answer = [&](std::uint64_t serial, Packet<wire::RowAnswer> rows) {
    Packet<wire::ToScheduler>& packet = packets.emplace_back();
    packet.payloads = std::move(rows.payloads);
    (*packet.header.mutable_rows() = std::move(rows.header)).set_serial(serial);
  };
  for (const wire::RowFetch& fetch : requests.fetches())
    answer(fetch.serial(), table(fetch.table()).fetch(fetch));
  for (const wire::RowScan& scan : requests.scans())
    answer(scan.serial(), table(scan.table()).scan(scan));
  return packets;
}

}  // namespace paceline
