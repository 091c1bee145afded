#include "scheduler/export/row_collector.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <random>

#include "common/protocol/table_conversion.h"
#include "common/table/first_rows.h"
#include "server/rows/stored_table.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

// One table on some shards, whose written rows are their ids over and over.
struct ShardedTable {
  static constexpr FirstRows kFirst{FirstRows::Kind::kUniform, 1, 7};

  ShardedTable(const TableSpec& spec, int count, const std::vector<std::uint64_t>& ids)
      : width(spec.width), written(find_distinct(ids).ids) {
    key.set_name("t");
    *key.mutable_table() = to_wire(spec);
    wire::RowWrite write;
    *write.mutable_restart() = to_wire(kFirst);
    for (int shard = 0; shard < count; ++shard) {
      const RowRun run = run_of(written, partitions_of(shard, count));
      Rows rows{{written.data() + run.first, written.data() + run.first + run.count}, {}};
      for (const std::uint64_t id : rows.ids)
        rows.values.insert(rows.values.end(), width, static_cast<float>(id));
      shards.emplace_back("t", 0, spec, partitions_of(shard, count)).write(rows.view(), write);
    }
  }

  Packet<wire::RowAnswer> answer(const RowCollector::Request& request) {
    StoredTable& shard = shards[request.shard];
    const wire::TableRequests& asked = request.message;
    const bool scans = asked.fetches().empty();
    Packet<wire::RowAnswer> packet =
        scans ? shard.scan(asked.scans(0)) : shard.fetch(asked.fetches(0));
    packet.header.set_serial(scans ? asked.scans(0).serial() : asked.fetches(0).serial());
    return packet;
  }

  // Answers come in any order. A shard that moves loses some requests, and answers others twice.
  void serve(RowCollector& collector, std::mt19937& random, bool until_complete) {
    std::vector<RowCollector::Request> open;
    while (until_complete ? !collector.complete() : collector.awaits_answers()) {
      for (auto& request : collector.take_requests(random() % 3 > 0)) open.push_back(request);
      if (open.empty()) continue;
      std::swap(open[random() % open.size()], open.back());
      if (random() % 16 == 0) {
        collector.on_shard_moved(open.back().shard);
      } else {
        const Packet<wire::RowAnswer> packet = answer(open.back());
        for (const FilePiece& piece : collector.add(packet.header, packet.payloads)) {
          REQUIRE(piece.offset + piece.bytes.size() <= file.size());
          std::memcpy(file.data() + piece.offset, piece.bytes.data(), piece.bytes.size());
        }
      }
      open.pop_back();
    }
  }

  RowCollector collect(unsigned seed, bool listed = false) {
    std::mt19937 random(seed);
    RowCollector collector(tables_to_export({&key, 1}, {}), static_cast<int>(shards.size()));
    serve(collector, random, false);
    collector.tables()[0].listed |= listed;
    plan = plan_safetensors(collector.tables()[0].tensors());
    file.resize(plan.size);
    collector.place(plan.offsets);
    serve(collector, random, true);
    return collector;
  }

  template <typename Element>
  std::vector<Element> tensor(std::size_t index, std::size_t count) const {
    std::vector<Element> values(count);
    std::copy_n(file.data() + plan.offsets.at(index), count * sizeof(Element),
                reinterpret_cast<char*>(values.data()));
    return values;
  }

  std::uint32_t width;
  std::vector<std::uint64_t> written;
  wire::Key key;
  std::deque<StoredTable> shards;
  SafetensorsPlan plan;
  std::vector<char> file;
};

std::vector<std::uint64_t> every_third_id(std::uint64_t below) {
  std::vector<std::uint64_t> ids;
  for (std::uint64_t id = 0; id < below; id += 3) ids.push_back(id);
  return ids;
}

TEST_CASE("a fixed table has a row for every id on any number of shards") {
  const int shards = GENERATE(1, 2, 5);
  const auto [rows, width] =
      GENERATE(table<std::uint64_t, std::uint32_t>({{1, 1}, {33'000, 1}, {700, 512}}));
  ShardedTable table({.rows = rows, .width = width}, shards, every_third_id(rows));
  CHECK(table.collect(shards).nonfinite().fault.empty());
  std::vector<float> expected(rows * width);
  for (std::uint64_t id = 0; id < rows; ++id) {
    const std::span row = std::span(expected).subspan(id * width, width);
    id % 3 == 0 ? std::fill(row.begin(), row.end(), static_cast<float>(id))
                : make_first_row(ShardedTable::kFirst, id, row);
  }
  const bool equal = table.tensor<float>(0, expected.size()) == expected;
  CHECK(equal);
}

TEST_CASE("a listed table has the rows held in one order on any number of shards") {
  const int shards = GENERATE(1, 2, 5);
  const std::uint64_t below = GENERATE(0, 4, 5000);
  TableSpec spec{.width = 512};
  if (GENERATE(false, true)) spec.rows = std::uint64_t{1} << 60;
  ShardedTable table(spec, shards, every_third_id(below));
  table.collect(shards, true);
  CHECK(table.tensor<std::uint64_t>(1, table.written.size()) == table.written);
  std::vector<float> expected;
  for (const std::uint64_t id : table.written)
    expected.insert(expected.end(), spec.width, static_cast<float>(id));
  const bool equal = table.tensor<float>(0, expected.size()) == expected;
  CHECK(equal);
}

TEST_CASE("rows that overflow a key's own type count as infinite") {
  ShardedTable table({.rows = 70'001, .width = 1}, 2, {2, 70'000});
  table.key.set_type(wire::Key::FLOAT16);
  CHECK(table.collect(0).nonfinite().infinities == 1);
  CHECK(table.tensor<std::uint16_t>(0, 3).back() == 0x4000);
}

TEST_CASE("a vast table is asked for only a little at a time and a wrong answer is refused") {
  ShardedTable table({.rows = std::uint64_t{1} << 40, .width = 1024}, 2, {});
  RowCollector collector(tables_to_export({&table.key, 1}, {}), 2);
  std::mt19937 random;
  table.serve(collector, random, false);
  collector.place(std::vector<std::uint64_t>{0});
  CHECK(collector.take_requests(false).empty());
  const std::vector<RowCollector::Request> requests = collector.take_requests(true);
  std::uint64_t bytes = 0;
  for (const auto& request : requests) bytes += request.message.fetches(0).ids().size() * 4096;
  CHECK(bytes == 16 << 20);
  CHECK(collector.take_requests(true).empty());

  Packet<wire::RowAnswer> packet = table.answer(requests[0]);
  SECTION("with too few values") {
    CHECK_THROWS_WITH(collector.add(packet.header, {}), Says("rows of table 't'"));
  }
  SECTION("or, for the model, with a NaN") {
    for (const auto& request : {requests[0], requests[1]}) {
      const std::vector<float> nans(request.message.fetches(0).ids().size() * 1024,
                                    std::numeric_limits<float>::quiet_NaN());
      collector.add(table.answer(request).header, std::vector{copy_payload(nans)});
    }
    CHECK(collector.nonfinite().fault == "table 't' holds a NaN or an infinity");
  }
}

}  // namespace
}  // namespace paceline::test
