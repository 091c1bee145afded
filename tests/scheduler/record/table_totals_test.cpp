#include "scheduler/record/table_totals.h"

#include "common/base/json.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

TEST_CASE("a table's totals cover all shards and outlast a failover") {
  TableTotals totals;
  wire::Key key;
  key.set_name("users");
  key.mutable_table()->set_width(8);
  totals.declare(3, key);
  const auto report = [&](const char* server, int shard, int rows, int evictions, int pushed) {
    wire::ServerAccount all;
    wire::TableAccount& account = *all.add_tables();
    account.set_table(3);
    account.set_shard(shard);
    account.set_rows(rows);
    account.set_bytes(100 * account.rows());
    account.set_evictions(evictions);
    account.set_rows_pushed(pushed);
    account.set_bytes_received(40 * account.rows_pushed());
    totals.add(server, all.tables());
  };
  report("a", 0, 5, 0, 10);
  report("b", 1, 7, 4, 20);
  report("a", 0, 6, 1, 30);
  report("a", 1, 9, 6, 10);  // as a backup it had evicted the same four
  CHECK(totals.to_json()[0]["rows_pushed_per_step"].is_null());
  for (int step = 0; step < 10; ++step) totals.count_step();
  const Json table = totals.to_json().at(0);
  CHECK(table["rows"] == 15);
  CHECK(table["evictions"] == 7);
  CHECK(table["rows_pushed_per_step"] == 6);
  CHECK(
      totals.log_lines() ==
      std::vector<std::string>{
          "Table 'users': 15 rows in 1.5 kB, 7 evicted; a step fetches 0 and pushes 6, in 240 B"});
}

}  // namespace
}  // namespace paceline::test
