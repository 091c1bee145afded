#include "server/table_memory_watch.h"

#include <algorithm>
#include <random>
#include <vector>

#include "tests/support/catch.h"

namespace paceline::test {
namespace {

constexpr std::uint64_t kMegabyte = 1'000'000;
constexpr std::uint64_t kGigabyte = 1000 * kMegabyte;

// A host on which all servers have the same tables, with rows of 100 bytes.
struct WatchedHost {
  std::uint64_t memory = 0;  // that is free without the tables
  int servers = 1;
  std::vector<TableSize> tables{{.name = "users"}};
  int measurements = 0;
  TableMemoryWatch watch{servers, [this] {
                           ++measurements;
                           return free();
                         }};
  Time now{Seconds(1000)};

  std::uint64_t free() const {
    std::uint64_t left = memory;
    for (const TableSize& table : tables) left -= std::min(left, servers * table.bytes);
    return left;
  }

  std::optional<wire::MemoryShortage> step(std::uint64_t growth, Seconds length = Seconds(0.05)) {
    tables.front().bytes += growth;
    tables.front().rows = tables.front().bytes / 100;
    now += length;
    return watch.due(now) ? watch.review(tables, now) : std::nullopt;
  }

  // Nothing if the table reaches `most` first.
  std::optional<wire::MemoryShortage> grow(std::uint64_t growth, std::uint64_t most) {
    while (tables.front().bytes + growth <= most) {
      if (auto shortage = step(growth)) return shortage;
    }
    return std::nullopt;
  }
};

TEST_CASE("a growing table stops the job late but with room for more steps and a checkpoint") {
  std::mt19937_64 random(GENERATE(range(0, 40)));
  WatchedHost host{.memory = (4 + random() % 1000) * kGigabyte,
                   .servers = static_cast<int>(1 + random() % 4)};
  const std::uint64_t growth = host.memory / host.servers / (1000 + random() % 9000);
  const wire::MemoryShortage shortage = host.grow(growth, host.memory).value();
  CHECK_FALSE(shortage.exhausted());
  CHECK(shortage.available() == host.free());
  CHECK(host.free() < host.memory * 0.3);
  // Its maps double, and the workers take a second to reach a regroup.
  host.tables.front().bytes += host.tables.front().bytes / 10 + 20 * growth;
  CHECK(host.free() > 300 * kMegabyte);
}

TEST_CASE("a job that goes on growing is told once more before nothing is left") {
  WatchedHost host{.memory = GENERATE(400, 2000, 64'000) * kMegabyte};
  CHECK_FALSE(host.grow(5 * kMegabyte, host.memory).value().exhausted());
  CHECK(host.grow(5 * kMegabyte, host.memory).value().exhausted());
  CHECK(host.free() > 30 * kMegabyte);
  CHECK_FALSE(host.grow(5 * kMegabyte, 2 * host.memory));
}

TEST_CASE("a table whose limit fits may fill the host") {
  WatchedHost host{.memory = 100 * kGigabyte};
  const bool fits = GENERATE(true, false);
  const std::uint64_t most = (fits ? 97 : 101) * kGigabyte;
  host.tables[0].share = 0.25;
  wire::Table& spec = host.tables[0].spec;
  GENERATE(true, false) ? spec.set_memory_limit(4 * most) : spec.set_rows(4 * most / 100);
  CHECK(host.grow(10 * kMegabyte, most).has_value() == !fits);
}

TEST_CASE("a full host is not blamed on a table that is small or has stopped growing") {
  WatchedHost small{.memory = 200 * kMegabyte};
  CHECK_FALSE(small.grow(kMegabyte, 90 * kMegabyte));

  WatchedHost still{.memory = 100 * kGigabyte};
  CHECK_FALSE(still.grow(100 * kMegabyte, 50 * kGigabyte));
  CHECK(still.measurements < 60);
  still.memory = 50 * kGigabyte;
  CHECK_FALSE(still.step(0, Seconds(10)));
  CHECK(still.step(1));
}

TEST_CASE("a table that fits is restored at any pace, and one that does not is refused") {
  WatchedHost host{.memory = 16 * kGigabyte};
  host.tables[0].pushed = false;
  const std::uint64_t growth = GENERATE(kGigabyte / 10, 13 * kGigabyte);
  CHECK_FALSE(host.grow(growth, 13 * kGigabyte));
  host.tables[0].pushed = GENERATE(false, true);
  CHECK_FALSE(host.grow(kMegabyte, 13 * kGigabyte + 100 * kMegabyte));
  CHECK(host.grow(kGigabyte / 10, 15 * kGigabyte));
}

TEST_CASE("a shortage names the largest table that can grow and counts its backups") {
  WatchedHost host{.memory = 20 * kGigabyte};
  host.tables.push_back({.name = "users", .bytes = kGigabyte, .backup = true});
  host.tables.push_back({.name = "bounded", .bytes = 10 * kGigabyte});
  host.tables.back().spec.set_memory_limit(10 * kGigabyte);
  host.step(0, Seconds(2));
  const wire::MemoryShortage shortage = host.grow(10 * kMegabyte, host.memory).value();
  CHECK(shortage.table() == "users");
  CHECK(shortage.bytes() == host.tables[0].bytes + kGigabyte);
  CHECK(shortage.backup_bytes() == kGigabyte);
  CHECK(shortage.all_bytes() == shortage.bytes() + 10 * kGigabyte);
}

}  // namespace
}  // namespace paceline::test
