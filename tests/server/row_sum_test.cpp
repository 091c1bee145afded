#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "common/base/random.h"
#include "common/table/row_order.h"
#include "tests/server/collective_cluster.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

constexpr std::uint32_t kSummedWidth = 3;

wire::Collective row_sum_call(std::uint32_t width = kSummedWidth, bool mean = false) {
  wire::Collective call;
  call.set_name("c");
  call.set_kind(wire::Collective::ROW_SUM);
  call.mutable_rows()->set_width(width);
  call.mutable_rows()->set_mean(mean);
  return call;
}

RowsToSum rows_to_sum(Rows own, std::uint64_t round_bytes = RowsToSum().round_bytes) {
  return {std::make_shared<const Rows>(std::move(own)), std::make_shared<Rows>(), round_bytes};
}

Rows some_rows(std::size_t count, std::uint64_t seed) {
  Random random(seed);
  std::vector<std::uint64_t> ids(count);
  for (std::uint64_t& id : ids) id = random.below(2 * count);
  return coalesce(ids, random_floats(count * kSummedWidth, seed), kSummedWidth);
}

TEST_CASE("a sum of rows has the same bytes whatever the servers and the size of its rounds") {
  const std::uint64_t seed = GENERATE(range(0, 12));
  Random random(seed);
  const bool mean = seed % 2 == 1;
  std::vector<Rows> own;
  std::map<std::uint64_t, Floats> by_place;
  for (int rank = 0; rank < 3; ++rank) {
    const std::size_t count = random.below(3) == 0 ? random.below(2) : random.below(400);
    const Rows& rows = own.emplace_back(some_rows(count, 3 * seed + rank));
    for (std::size_t at = 0; at < rows.values.size(); ++at) {
      Floats& row = by_place.try_emplace(place_of(rows.ids[at / kSummedWidth]), kSummedWidth, 0.0F)
                        .first->second;
      row[at % kSummedWidth] += rows.values[at];
    }
  }
  std::vector<std::uint64_t> places;
  Floats values;
  for (const auto& [place, row] : by_place) {
    places.push_back(place);
    for (const float value : row) values.push_back(mean ? value / 3 : value);
  }
  for (const int servers : {1, 2, 5}) {
    for (const std::uint64_t round_bytes : {1, 700, 1 << 17}) {
      CAPTURE(seed, servers, round_bytes);
      CollectiveCluster cluster(3, servers);
      std::vector<RowsToSum> calls;
      for (int rank = 0; rank < 3; ++rank) {
        calls.push_back(rows_to_sum(own[rank], round_bytes));
        cluster.clients[rank].start(row_sum_call(kSummedWidth, mean), calls.back());
      }
      cluster.run();
      for (int rank = 0; rank < 3; ++rank) {
        REQUIRE(cluster.finished[rank].size() == 1);
        REQUIRE(std::ranges::equal(calls[rank].sum->ids, places, {}, place_of));
        REQUIRE(calls[rank].sum->values == values);
      }
    }
  }
}

TEST_CASE("a small sum of rows takes one round trip and lets NaN and infinity pass") {
  CollectiveCluster cluster(2, 2);
  const std::vector calls{rows_to_sum({{7}, {NAN, INFINITY, 1}}), rows_to_sum({{7}, {1, 1, 2}})};
  for (int rank = 0; rank < 2; ++rank) {
    cluster.clients[rank].start(row_sum_call(), calls[rank]);
    for (int server = 0; server < 2; ++server) REQUIRE(cluster.send(rank, server));
  }
  for (int server = 0; server < 2; ++server) REQUIRE(cluster.hear(0, server));
  REQUIRE(cluster.finished[0].size() == 1);
  const Floats& sum = calls[0].sum->values;
  CHECK((std::isnan(sum.at(0)) && sum.at(1) == INFINITY && sum.at(2) == 3));
}

TEST_CASE("a sum of rows does not send a worker the rows that it alone gave") {
  CollectiveCluster cluster(2);
  for (int rank = 0; rank < 2; ++rank) {
    const std::vector<std::uint64_t> ids{7, 8U + rank};
    cluster.clients[rank].start(row_sum_call(1), rows_to_sum(coalesce(ids, Floats{1, 1}, 1)));
    REQUIRE(cluster.send(rank, 0));
  }
  const auto answer = cluster.shards[0].next_reply(0).value();
  const auto& ids = answer.header.collective().rows().ids();
  CHECK(std::set(ids.begin(), ids.end()) == std::set<std::uint64_t>{7, 9});
  CHECK(answer.payloads.at(0).values.size() == 2);
}

TEST_CASE("a large sum of rows sends little twice and stays within its window") {
  constexpr std::uint64_t kRoundBytes = 2000;
  CollectiveCluster cluster(2);
  std::uint64_t bytes = 0;
  for (int rank = 0; rank < 2; ++rank) {
    const RowsToSum call = rows_to_sum(some_rows(10'000, rank), kRoundBytes);
    bytes += call.own->values.size() * sizeof(float);
    cluster.clients[rank].start(row_sum_call(), call);
  }
  for (int rank = 0; rank < 2; ++rank) REQUIRE(cluster.send(rank, 0));
  REQUIRE(cluster.hear(1, 0));
  cluster.run(1);
  CHECK(cluster.all_sent() < bytes * 2 / 3);
  cluster.run();
  CHECK(cluster.finished[1].size() == 1);
  CHECK(cluster.all_sent() < bytes + kRoundBytes);
}

TEST_CASE("workers that disagree on a sum of rows are told how") {
  const auto [other, difference] = GENERATE(table<wire::Collective, std::string>(
      {{row_sum_call(4), "worker 1 asks for the sum of rows of width 4"},
       {row_sum_call(3, true), "worker 1 asks for the mean of rows of width 3"}}));
  CollectiveCluster cluster(2);
  cluster.clients[0].start(row_sum_call(), rows_to_sum({}));
  cluster.clients[1].start(other, rows_to_sum({}));
  CHECK_THROWS_WITH(cluster.run(), Says("disagree on all-reduce 'c'") && Says(difference));
}

TEST_CASE("neither side of a sum of rows trusts the other's ids or frames") {
  using Damage = std::function<void(wire::SummedRows&, std::vector<Payload>&)>;
  const std::vector<Damage> damages{
      [](auto& rows, auto&) { rows.mutable_ids()->SwapElements(0, 1); },
      [](auto& rows, auto&) { rows.set_ids(1, rows.ids(0)); },
      [](auto& rows, auto&) { rows.mutable_ids()->RemoveLast(); },
      [](auto&, auto& frames) { frames.clear(); }};
  const Damage& damage = damages[GENERATE_COPY(range<std::size_t>(0, damages.size()))];
  CollectiveCluster cluster(2);
  for (auto& client : cluster.clients) client.start(row_sum_call(), rows_to_sum(some_rows(20, 1)));
  cluster.send(1, 0);
  SECTION("the server") {
    auto request = cluster.clients[0].next_request(0).value();
    cluster.workers.at(0).client.stamp(0, request.header);
    damage(*request.header.mutable_collective()->mutable_rows(), request.payloads);
    CHECK_THROWS_WITH(cluster.shards[0].receive(request), Says("all-reduce 'c' is malformed"));
  }
  SECTION("the worker") {
    cluster.send(0, 0);
    auto answer = cluster.shards[0].next_reply(0).value();
    damage(*answer.header.mutable_collective()->mutable_rows(), answer.payloads);
    CHECK_THROWS_WITH(cluster.clients[0].receive(0, answer), Says("rows that do not fit"));
  }
}

}  // namespace
}  // namespace paceline::test
