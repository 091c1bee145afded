#include <array>
#include <atomic>
#include <optional>
#include <thread>

#include "proto/control.pb.h"
#include "tests/support/catch.h"
#include "tests/support/late_device.h"
#include "worker/kvstore/cluster/table_calls.h"
#include "worker/kvstore/kvstore.h"
#include "worker/kvstore/tables/open_look_ups.h"

namespace paceline {
namespace {

using TestIds = std::vector<std::int64_t>;
using TestRows = std::vector<float>;

Table make_test_table(KVStore& store, const Key& key, const TableSpec& spec) {
  return store.init_tables(std::array{TableInit{key, spec, RowOptimizer{.learning_rate = 1}}})[0];
}

TestRows read_in_order(KVStore& store, const Table& table, const TestIds& ids) {
  const LookUp found = store.look_up(std::array{RowRequest{table, ids}}).front();
  TestRows rows;
  for (const std::int64_t position : found.positions()) {
    const auto row = found.rows().subspan(position * found.width(), found.width());
    rows.insert(rows.end(), row.begin(), row.end());
  }
  return rows;
}

TEST_CASE("rows come from a device and go to one after the work that is queued there") {
  const DType type = GENERATE(DType::kFloat32, DType::kFloat16, DType::kBFloat16);
  const auto device = test::make_late_device(0, false);
  KVStore store({.type = GENERATE("local", "device")});
  const Table table = make_test_table(store, "t", {.rows = 5, .width = 2});
  const auto stream = device->make_stream();
  const auto ready = device->make_event();
  const Memory memory = device->allocate(10 * size_of(type));
  std::vector<std::byte> host(10 * size_of(type));
  TestRows got(10);
  for (int round = 1; round <= 20; ++round) {
    narrow(TestRows{1, 2, 3, 4, 0, 1, 1, 1, 9, 9}, type, host.data());
    stream->copy(host.data(), memory.get(), host.size());
    stream->record(*ready);
    const TestIds pushed{3, 1, 3, 0};
    const TensorView values(memory.get(), 8, type, device.get(), ready.get());
    store.push_rows(std::array{RowPush{table, {{pushed, values}}}});
    store.row_sparse_pull("t", MutableTensorView(memory.get(), 10, type, device.get()),
                          TestIds{3, 4, 1, 3});
    stream->copy(memory.get(), host.data(), host.size());
    stream->synchronize();
    widen(host.data(), type, got);
    const auto n = static_cast<float>(round);
    REQUIRE(got == TestRows{0, 0, -3 * n, -4 * n, 0, 0, -n, -3 * n, 0, 0});
  }
}

TEST_CASE("threads that look ahead and push each get their own table's latest rows") {
  KVStore store({.type = "local"});
  std::vector<Table> tables;
  for (int key = 0; key < 3; ++key) tables.push_back(make_test_table(store, key, {.width = 1}));
  const TestIds ids{-7};
  const TestRows one{1};
  std::atomic<int> wrong = 0;
  {
    std::vector<std::jthread> threads;
    for (const Table& table : tables) {
      threads.emplace_back([&] {
        for (int step = 1; step <= 100; ++step) {
          const auto next = store.look_up(std::array{RowRequest{table, ids}}, {true, true});
          store.push_rows(std::array{RowPush{table, {{ids, one}}}});
          if (next.front().rows()[0] != static_cast<float>(-step)) ++wrong;
        }
      });
    }
  }
  CHECK(wrong == 0);
  CHECK(read_in_order(store, tables[0], {-7, 8, -7}) == TestRows{-100, 0, -100});
}

TEST_CASE("a look-up keeps its rows when its store has ended") {
  std::optional<LookUp> kept;
  {
    KVStore store({.type = "local"});
    const Table table = make_test_table(store, "t", {.rows = 2, .width = 1});
    const TestRows values{5, 6};
    table.write_all(values);
    const TestIds ids{1};
    kept = store.look_up(std::array{RowRequest{table, ids}}).front();
    store.close();
    CHECK_THROWS(table.count());
  }
  CHECK(kept->rows()[0] == 6);
}

TEST_CASE("tables and local steps refuse each other") {
  const RunDescription local{.local_steps = {.period = 4}};
  KVStore first({.type = "local"});
  make_test_table(first, "t", {.width = 1});
  CHECK_THROWS_WITH(first.describe(local), Says("table 't' cannot be trained with local steps"));
  KVStore second({.type = "local"});
  second.describe(local);
  CHECK_THROWS_WITH(make_test_table(second, "u", {.width = 1}), Says("table 'u' cannot"));
}

TEST_CASE("a look-up made ahead is refreshed once and only while it is wanted") {
  std::array<TableInfo, 2> tables{{{.number = 0}, {.number = 1}}};
  const auto state_of = [&](std::size_t table) {
    auto state = std::make_shared<LookUpState>();
    state->table = &tables.at(table);
    return state;
  };
  OpenLookUps open(false);
  LookUpStates next{state_of(0), state_of(1), state_of(0)};
  LookUpStates later{state_of(0), state_of(1)};
  CHECK(open.add(next, true) == TableFetch::Kind::kAhead);
  open.add(later, true);
  CHECK(open.on_push(0) == LookUpStates{next[0], next[2]});
  CHECK(open.on_wait(*next[0]).empty());
  next[0]->settled = true;

  SECTION("a wait takes along the stale ones of its call") {
    open.on_write(0);
    CHECK(open.on_wait(*next[1]) == LookUpStates{next[1], next[2]});
    CHECK(open.on_wait(*next[2]).empty());
  }
  SECTION("other workers may have written before a meeting") {
    open.on_meeting();
    CHECK(open.on_wait(*next[2]).size() == 2);
  }
  SECTION("dropped ones make way") {
    next.clear();
    CHECK(open.on_push(0) == LookUpStates{later[0]});
    later.clear();
    CHECK(open.on_push(1).empty());
  }
  SECTION("evaluation needs no refresh unless other workers push freely") {
    const LookUpStates states{state_of(1)};
    CHECK(open.add(states, false) == TableFetch::Kind::kAll);
    CHECK(open.on_wait(*states[0]).empty());
    OpenLookUps async(true);
    const LookUpStates others{state_of(1)};
    async.add(others, false);
    CHECK(async.on_wait(*others[0]) == others);
  }
}

TEST_CASE("calls on tables tell what holds them up and what must follow them") {
  using Kind = TableCalls::Part::Kind;
  TableCalls calls(std::make_shared<Accounts>());
  const auto open_calls = [&] {
    wire::Activity report;
    calls.describe(true, report);
    std::string words;
    for (const auto& call : report.calls())
      words += (call.kind() == wire::Activity::Call::PUSH ? "push " : "read ") + call.name() + ";";
    return words;
  };
  TableBatch push;
  TableBatch read;
  const Ticket pushed = calls.enter({{0, "a", Kind::kPush}, {1, "b", Kind::kPush}}, push);
  const Ticket looked = calls.enter({{0, "a"}, {1, "b"}}, read);
  bool followed = false;
  calls.after_changes([&] { followed = true; });
  CHECK(open_calls() == "push a;push b;");
  push.on_changed(0);
  CHECK(open_calls() == "push b;");
  calls.wait(TableCalls::Which::kWrites);
  CHECK_FALSE((followed || pushed.done()));
  push.on_changed(1);
  push.on_done();
  CHECK((followed && pushed.done() && calls.has_pushed()));
  CHECK(open_calls() == "read table 'a';");

  for (std::size_t count = 1; count < kMostCallsPerKey; ++count) {
    CHECK_FALSE(calls.obstacle(1));
    TableBatch batch;
    calls.enter({{1, "b"}}, batch);
  }
  CHECK((calls.obstacle(1) && !calls.obstacle(0)));
  calls.cancel(std::make_exception_ptr(Error("lost")));
  read.on_done();
  CHECK_THROWS_WITH(looked.wait(), "lost");
  CHECK_THROWS_WITH(calls.wait(), "lost");
}

}  // namespace
}  // namespace paceline
