#include "common/protocol/collective.h"

#include <cmath>
#include <functional>
#include <limits>

#include "common/protocol/byte_frames.h"
#include "tests/server/collective_cluster.h"
#include "tests/support/catch.h"
#include "worker/kvstore/exchange/collective_client.h"

namespace paceline::test {
namespace {

using Bytes = std::vector<std::byte>;
using Int64s = std::vector<std::int64_t>;

Bytes random_bytes(std::size_t count, std::uint64_t seed) {
  // Its length has no factor in common with a piece's.
  const Floats pattern = random_floats(1009, seed);
  Bytes bytes(count);
  for (std::size_t at = 0; at < count; at += 1009 * sizeof(float)) {
    std::memcpy(&bytes[at], pattern.data(), std::min(count - at, 1009 * sizeof(float)));
  }
  return bytes;
}

bool equal_bytes(const Bytes& one, const Bytes& other) {
  return one.size() == other.size() &&
         (one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0);
}

TEST_CASE("an all-reduce keeps all 64 bits of integers") {
  constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();
  const auto [kind, expected] = GENERATE(
      table<wire::Collective::Kind, Int64s>({{wire::Collective::SUM, {kMost - 1, -2, -kMost - 1}},
                                             {wire::Collective::MIN, {1, -7, 1}},
                                             {wire::Collective::MAX, {kMost - 2, 5, kMost}}}));
  CollectiveCluster cluster(2);
  Int64s first{kMost - 2, -7, kMost};
  Int64s second{1, 5, 1};
  cluster.all_reduce(0, first, kind);
  cluster.all_reduce(1, second, kind);
  cluster.run();
  CHECK(first == expected);
  CHECK(second == expected);
}

TEST_CASE("a NaN of any worker survives every operation") {
  const auto kind = GENERATE(wire::Collective::SUM, wire::Collective::MIN, wire::Collective::MAX);
  CollectiveCluster cluster(3);
  std::vector<std::vector<double>> values{{NAN, 1, 1}, {2, NAN, 2}, {0, 0, NAN}};
  for (int rank = 0; rank < 3; ++rank) cluster.all_reduce(rank, values[rank], kind);
  cluster.run();
  CHECK(std::ranges::all_of(values[1], [](double value) { return std::isnan(value); }));
}

TEST_CASE("a partial all-reduce waits for nobody and the last worker sees all") {
  CollectiveCluster cluster(3);
  const auto add = [&](int rank, std::int64_t value) {
    Int64s values{value};
    cluster.all_reduce(rank, values, wire::Collective::SUM, true);
    cluster.run();
    return values.front();
  };
  CHECK(add(2, 7) == 7);
  CHECK(add(2, 100) == 100);
  cluster.note_left(2);
  CHECK(add(0, 1) == 101);
  CHECK(add(1, 10) == 111);
  CHECK(add(1, 20) == 20);
}

TEST_CASE("a broadcast of any size gives every worker the root's bytes") {
  const std::size_t size = GENERATE(as<std::size_t>(), 0, 1, 65'537, kMostOpeningBytes,
                                    kMostOpeningBytes + 1, 5 * kBroadcastPieceBytes);
  CollectiveCluster cluster(3, 2);
  std::vector<Bytes> buffers{Bytes(size), Bytes(size), random_bytes(size, 1)};
  for (int rank = 0; rank < 3; ++rank) cluster.broadcast(rank, buffers[rank], 2);
  cluster.run();
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(cluster.finished[rank].size() == 1);
    CHECK(equal_bytes(buffers[rank], random_bytes(size, 1)));
  }
}

TEST_CASE("a slow worker holds a root back and the servers share what it sends") {
  // One large buffer, and many that would each fit an opening round.
  const auto [calls, size] =
      GENERATE(table<int, std::size_t>({{1, 40 << 20}, {40, kMostOpeningBytes}}));
  CollectiveCluster cluster(2, 4);
  Bytes source = random_bytes(size, 2);
  std::vector<Bytes> targets(calls, Bytes(size));
  for (int call = 0; call < calls; ++call) cluster.broadcast(0, source, 0, std::to_string(call));
  cluster.run();
  CHECK(cluster.all_sent() <= CollectiveClient::kWindowBytes);

  // In the other order, and it goes deaf once it has asked for pieces.
  for (int call = calls - 1; call >= 0; --call) {
    cluster.broadcast(1, targets[call], 0, std::to_string(call));
  }
  cluster.run(1);
  for (int server = 0; calls == 1 && server < 4; ++server) cluster.hear(1, server);
  cluster.run(1);
  CHECK(cluster.all_sent() >= CollectiveClient::kWindowBytes);
  CHECK(cluster.all_sent() <= (calls == 1 ? 1 : 2) * CollectiveClient::kWindowBytes);

  cluster.run();
  CHECK(std::ssize(cluster.finished[0]) == calls);
  CHECK(std::ranges::all_of(targets, [&](const Bytes& got) { return equal_bytes(got, source); }));
  for (int server = 0; server < 4; ++server) CHECK(cluster.sent[server] > calls * size / 8);
}

TEST_CASE("an all-reduce overtakes the replies to pushes and the pieces of a broadcast") {
  CollectiveCluster cluster(2);
  std::vector<Bytes> buffers(2, Bytes(2 * kMostOpeningBytes));
  std::vector<Int64s> values(2, {1});
  for (int rank = 0; rank < 2; ++rank) cluster.broadcast(rank, buffers[rank], 0, "large");
  for (int rank = 0; rank < 2; ++rank) cluster.send(rank, 0);
  for (int rank = 0; rank < 2; ++rank) cluster.hear(rank, 0);
  for (int rank = 0; rank < 2; ++rank) {
    cluster.start(rank, push_pull(kSum));
    cluster.deliver(rank);
    cluster.send(rank, 0);
    cluster.all_reduce(rank, values[rank]);
    cluster.send(rank, 0);
  }
  cluster.shards[0].work(~0ULL);
  cluster.hear(1, 0);
  CHECK(values[1] == Int64s{2});
}

TEST_CASE("workers that disagree on a collective are told its name and how") {
  CollectiveCluster cluster(2);
  Int64s one(1);
  Int64s two(2);
  std::vector<double> floats(1);
  Bytes bytes(8);
  Bytes more(2 * kMostOpeningBytes);
  std::string difference;
  SECTION("in an all-reduce") {
    cluster.all_reduce(0, one);
    SECTION("size") {
      cluster.all_reduce(1, two);
      difference = "worker 1 asks for the sum of 2 int64 values";
    }
    SECTION("type") {
      cluster.all_reduce(1, floats);
      difference = "worker 1 asks for the sum of 1 float64 value";
    }
    SECTION("operation") {
      cluster.all_reduce(1, one, wire::Collective::MAX);
      difference = "worker 1 asks for the max of";
    }
    SECTION("waiting") {
      cluster.all_reduce(1, one, wire::Collective::SUM, true);
      difference = "worker 1 asks for the partial sum of";
    }
    SECTION("kind") {
      cluster.broadcast(1, bytes);
      difference = "worker 1 asks for a broadcast of 8 bytes";
    }
    CHECK_THROWS_WITH(cluster.run(), Says("disagree on all-reduce 'c'") && Says(difference) &&
                                         Says("Worker 0 asks for the sum of 1 int64 value,"));
  }
  SECTION("in a broadcast") {
    cluster.broadcast(0, bytes);
    SECTION("size") {
      cluster.broadcast(1, more);
      difference = "worker 1 asks for a broadcast of 2097152 bytes";
    }
    SECTION("root") {
      cluster.broadcast(1, bytes, 1);
      difference = "worker 1 asks for a broadcast of 8 bytes from root 1";
    }
    CHECK_THROWS_WITH(cluster.run(), Says("disagree on broadcast 'c'") && Says(difference));
  }
}

TEST_CASE("nobody waits in a collective for a worker that has finished") {
  CollectiveCluster cluster(2);
  Int64s values(1);
  cluster.all_reduce(0, values);
  const auto says = Says("worker 1 has finished, but others still wait for it in all-reduce 'c'");
  SECTION("before the others come") {
    cluster.note_left(1);
    CHECK_THROWS_WITH(cluster.run(), says);
  }
  SECTION("while they wait") {
    cluster.run();
    CHECK_THROWS_WITH(cluster.note_left(1), says);
  }
}

TEST_CASE("no size in a collective's request is trusted") {
  using Damage = std::function<void(wire::Collective&, std::vector<Payload>&)>;
  const std::vector<Damage> damages{
      [](auto& call, auto&) { call.set_bytes(16); },
      [](auto& call, auto&) { call.set_bytes(7); },
      [](auto& call, auto&) { call.set_piece(1); },
      [](auto& call, auto&) { call.set_kind(static_cast<wire::Collective::Kind>(9)); },
      [](auto& call, auto&) { call.set_kind(wire::Collective::BROADCAST); },
      [](auto&, auto& frames) { frames.clear(); },
      [](auto&, auto& frames) { frames.push_back({}); },
      [](auto& call, auto& frames) {
        call.set_bytes(kMostOpeningBytes + 8);
        frames = to_frames(Bytes(call.bytes()));
      },
      [](auto& call, auto&) {
        call.set_kind(wire::Collective::BROADCAST);
        call.set_from_root(true);
        call.set_piece(2);
      }};
  for (const Damage& damage : damages) {
    CollectiveCluster cluster(2);
    Int64s values(1);
    cluster.all_reduce(0, values);
    Packet<wire::ToServer> packet = cluster.clients[0].next_request(0).value();
    cluster.workers.at(0).client.stamp(0, packet.header);
    damage(*packet.header.mutable_collective(), packet.payloads);
    CHECK_THROWS_WITH(cluster.shards[0].receive(packet), Says("worker 0") && Says("malformed"));
  }
}

TEST_CASE("an answer that does not fit its collective is refused") {
  CollectiveClient client(1);
  Int64s values{5};
  wire::Collective call;
  call.set_name("c");
  call.set_kind(wire::Collective::SUM);
  client.start(call, std::as_writable_bytes(std::span(values)));
  Packet<wire::ToWorker> answer{.payloads = to_frames(Bytes(GENERATE(0, 4, 16)))};
  *answer.header.mutable_collective() = call;
  CHECK_THROWS_WITH(client.receive(0, answer), Says("out of turn"));
  client.next_request(0);
  CHECK_THROWS_WITH(client.receive(0, answer), Says("do not fit all-reduce 'c'"));
  CHECK(values == Int64s{5});
}

}  // namespace
}  // namespace paceline::test
