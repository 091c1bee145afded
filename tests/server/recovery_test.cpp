// Checkpoints, and workers that come and go, as a server sees them.

#include <cmath>
#include <csignal>
#include <functional>
#include <optional>

#include "server/daemon/stop_signal.h"
#include "tests/server/core_cluster.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

using test::ClusterShape;
using test::CoreCluster;
using test::Floats;
using test::kMomentum;
using test::kSum;
using test::push_pull;
using test::same_bytes;
using Parts = std::vector<Packet<wire::ToScheduler>>;

const std::vector<std::uint64_t> kSizes = {5 * kChunkElements + 3, 7, kChunkElements};

void mark(CoreCluster& cluster, std::uint64_t number) {
  for (auto& [rank, worker] : cluster.workers) worker.client.mark_snapshot(number);
}

void take_parts(CoreCluster& cluster, Parts& parts, int most = 1000) {
  for (Shard& shard : cluster.shards) {
    for (int taken = 0; taken < most; ++taken) {
      auto part = shard.next_checkpoint_part();
      if (!part) break;
      parts.push_back(std::move(*part));
    }
  }
}

// Hands each chunk to the server that now holds it.
void resume(CoreCluster& cluster, const Parts& parts) {
  ChunkLayout layout(static_cast<int>(cluster.shards.size()));
  for (const std::uint64_t size : kSizes) layout.add_key(size);
  for (const auto& part : parts) {
    const wire::ChunkStates& states = part.header.checkpoint().states();
    for (int i = 0; i < states.chunks_size(); ++i) {
      const auto frames =
          std::span(part.payloads).subspan(std::size_t{states.arrays()} * i, states.arrays());
      Packet<wire::ToMember> order{.payloads = {frames.begin(), frames.end()}};
      wire::ChunkStates& one = *order.header.mutable_checkpoint()->mutable_states();
      one.set_key(states.key());
      one.set_rule(states.rule());
      one.set_arrays(states.arrays());
      one.add_chunks(states.chunks(i));
      one.add_updates(states.updates(i));
      one.add_updates_under_rule(states.updates_under_rule(i));
      for (int server = 0; server < layout.servers(); ++server) {
        if (!std::ranges::binary_search(layout.chunks_on(one.key(), server), one.chunks(0)))
          continue;
        REQUIRE(cluster.shards[server]
                    .on_order(order.header, order.payloads)
                    .at(0)
                    .header.checkpoint()
                    .applied());
      }
    }
  }
}

TEST_CASE("a snapshot is the state at its marker however far training has gone when it is sent") {
  const Optimizer optimizer = GENERATE(values<Optimizer>({kMomentum, {.rule = UpdateRule::kAdam}}));
  const int parts_a_step = GENERATE(0, 1, 1000);
  CoreCluster first({.workers = 2, .servers = 2, .sizes = kSizes, .threads = 2});
  // Adam's count of its own updates must not be taken for the key's.
  first.step(99, push_pull({.rule = UpdateRule::kNag, .momentum = 0.5F}));
  for (int step = 0; step < 2; ++step) first.step(step, push_pull(optimizer));
  mark(first, 1);
  first.deliver(0);
  Parts parts;
  Floats expected;
  for (int step = 2; step < 5; ++step) {
    take_parts(first, parts, parts_a_step);
    expected = first.step(step, push_pull(optimizer));
  }
  take_parts(first, parts);
  CHECK(std::ranges::count_if(parts, [](auto& p) { return p.header.checkpoint().last(); }) == 2);
  CHECK(parts.back().header.checkpoint().number() == 1);

  CoreCluster second({.workers = 2, .servers = 3, .sizes = kSizes});
  second.step(7, push_pull({.rule = UpdateRule::kAdamW}));  // none of which may be left
  resume(second, parts);
  Floats resumed;
  for (int step = 2; step < 5; ++step) resumed = second.step(step, push_pull(optimizer));
  CHECK(same_bytes(resumed, expected));
  CHECK(second.report().fewest_updates() == 6);
}

TEST_CASE("updates wait while a snapshot holds more than its limit and it stays exact") {
  constexpr std::uint64_t kChunkBytes = 2 * kChunkElements * sizeof(float);  // with momentum
  const std::uint64_t room = GENERATE(0, 2);                                 // in chunks
  const ClusterShape shape{.sizes = kSizes};
  CoreCluster unlimited(shape);
  CoreCluster cluster(shape);
  Shard& shard = cluster.shards[0];
  shard.limit_snapshot(room * kChunkBytes);
  for (CoreCluster* each : {&unlimited, &cluster}) {
    each->step(0, push_pull(kMomentum));
    mark(*each, 1);
    each->step(1, push_pull(kMomentum));
  }
  CHECK(shard.waits_for_snapshot());
  CHECK(shard.pending() == 8 - (room + 1));
  CHECK_FALSE(shard.work(~0ULL));

  Parts parts;
  for (int turn = 0; turn < 10; ++turn) {
    take_parts(cluster, parts, 1);
    cluster.settle();
  }
  CHECK(shard.pending() == 0);
  CHECK(same_bytes(cluster.memory(0), unlimited.memory(0)));
  CoreCluster resumed(shape);
  resume(resumed, parts);
  CHECK(same_bytes(resumed.step(1, push_pull(kMomentum)), unlimited.memory(0)));
}

TEST_CASE("a later marker takes the place of a checkpoint that was given up") {
  CoreCluster cluster({.sizes = {4}});
  mark(cluster, 1);
  const Floats weights = cluster.step(0, push_pull(kMomentum));
  mark(cluster, 2);
  cluster.step(1, push_pull(kMomentum));
  Parts parts;
  take_parts(cluster, parts);
  std::erase_if(parts, [](const auto& part) { return part.payloads.empty(); });
  REQUIRE(parts.size() == 1);
  CHECK(parts[0].header.checkpoint().number() == 2);
  CHECK(std::ranges::equal(parts[0].payloads[0].values, weights));
}

TEST_CASE("state that does not fit its key is refused and changes nothing") {
  using Damage = std::function<void(Packet<wire::ToMember>&, wire::ChunkStates&)>;
  const auto [damage, text] = GENERATE(table<Damage, std::string>({
      {[](auto&, auto& states) { states.set_key(1); }, "never initialised"},
      {[](auto&, auto& states) { states.set_chunks(0, 1); }, "not on this server"},
      {[](auto&, auto& states) { states.set_arrays(0); }, "malformed"},
      {[](auto&, auto& states) { states.set_rule(77); }, "malformed"},
      {[](auto&, auto& states) { states.clear_updates(); }, "malformed"},
      {[](auto& order, auto&) { order.payloads.pop_back(); }, "malformed"},
      {[](auto& order, auto&) { order.payloads[1] = copy_payload(Floats(3)); }, "wrong size"},
  }));
  CoreCluster cluster({.sizes = {4}});
  Packet<wire::ToMember> order{.payloads = {copy_payload(Floats(4, 1)), copy_payload(Floats(4))}};
  wire::ChunkStates& states = *order.header.mutable_checkpoint()->mutable_states();
  states.set_arrays(2);
  states.add_chunks(0);
  states.add_updates(1);
  states.add_updates_under_rule(1);
  damage(order, states);
  CHECK_THROWS_WITH(cluster.shards[0].on_order(order.header, order.payloads),
                    Says("cannot resume") && Says(text));
  CHECK(cluster.pull(0) == Floats(4, 0));
}

TEST_CASE("whenever a worker is dropped the others finish the step and see the same") {
  constexpr int kLost = 1;
  int whole = 0;    // chunks that had the lost worker's values
  int without = 0;  // and that did not
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    INFO("seed " << seed);
    Random random(seed);
    CoreCluster cluster({.workers = 3, .servers = 2, .sizes = kSizes, .shared = seed % 4 == 3});
    const auto start = [&](int rank) {
      std::ranges::fill(cluster.memory(rank), static_cast<float>(1 << rank));
      cluster.start_all_keys(rank, push_pull(kSum));
    };
    for (int rank = 0; rank < 3; ++rank) start(rank);
    for (std::uint64_t events = 0; events < 3 * seed; ++events) {
      const auto rank = static_cast<int>(random.below(3));
      const auto server = static_cast<int>(random.below(2));
      const std::uint64_t kind = random.below(3);
      if (kind == 0) cluster.deliver_one(rank, server);
      if (kind == 1) cluster.shards[server].work(1);
      if (kind == 2) cluster.answer_one(rank, server);
    }
    const std::weak_ptr<Floats> memory = cluster.drop(kLost).memory;
    CHECK(memory.expired());
    cluster.settle();
    REQUIRE(same_bytes(cluster.memory(0), cluster.memory(2)));
    const auto sevens = std::ranges::count(cluster.memory(0), 7.0F);
    const auto fives = std::ranges::count(cluster.memory(0), 5.0F);
    REQUIRE(sevens + fives == std::ssize(cluster.memory(0)));
    whole += sevens > 0 ? 1 : 0;
    without += fives > 0 ? 1 : 0;

    for (const int rank : {0, 2}) start(rank);
    cluster.settle();
    REQUIRE(same_bytes(cluster.memory(2), Floats(cluster.memory(2).size(), 5)));
    for (const Shard& shard : cluster.shards) REQUIRE(shard.pending() == 0);
  }
  CHECK(whole >= 10);
  CHECK(without >= 10);
}

TEST_CASE("all survivors hear of a lost worker's overflow or none does") {
  const bool served = GENERATE(false, true);
  CoreCluster cluster({.workers = 3, .sizes = {4}});
  cluster.memory(1)[0] = INFINITY;
  for (int rank = 0; rank < 3; ++rank) {
    cluster.start_whole_step(rank, push_pull({.skips_overflow = true}));
    cluster.deliver(rank);
  }
  if (served) cluster.shards[0].work(~0ULL);
  cluster.answer_one(0, 0);
  cluster.drop(1);
  cluster.settle();
  for (const int rank : {0, 2}) CHECK(cluster.fate(rank).skipped == served);
}

TEST_CASE("a sum per worker counts the survivors and among them one without a gradient") {
  CoreCluster cluster({.workers = 4, .sizes = {1}});
  for (int rank = 0; rank < 4; ++rank) {
    cluster.memory(rank)[0] = 6;
    KeyRequest request = push_pull({.learning_rate = 1});
    request.per_worker = true;
    request.weight = rank == 0 ? 0 : 1;
    if (rank != 3) cluster.start(rank, request);
  }
  cluster.settle();
  cluster.drop(3);
  cluster.settle();
  CHECK(cluster.memory(0)[0] == -4);
}

TEST_CASE("a worker that was given up cannot touch the weights even when its rank is in use") {
  const wire::Mode mode = GENERATE(wire::SYNC, wire::ASYNC);
  const bool reused = GENERATE(false, true);
  CoreCluster cluster({.workers = 2, .sizes = {4}, .mode = mode, .shared = true});
  std::ranges::fill(cluster.memory(1), 1);
  cluster.start(1, push_pull(kMomentum));
  CoreCluster::Worker woken = cluster.drop(1);
  if (reused) {
    cluster.invite(1);
    cluster.admit(1);
  }
  CHECK_THROWS_AS(cluster.shards[0].receive(*woken.client.next_request(0)), StrayMessage);
  wire::Attachment attachment;
  attachment.set_job(1);
  attachment.set_worker(1);
  attachment.set_segment(1);
  CHECK_THROWS_WITH(cluster.shards[0].attach(attachment, {}), Says("no longer a member"));
  CHECK(cluster.pull(reused ? 1 : 0) == Floats(4, 0));
}

TEST_CASE("a joiner can read but counts in rounds only once it has entered") {
  const int rank = GENERATE(0, 5);
  CoreCluster cluster({.workers = 2, .sizes = {4}, .shared = GENERATE(false, true)});
  const auto round = [&] {
    for (const auto& [member, worker] : cluster.workers) {
      if (worker.joining) continue;
      std::ranges::fill(cluster.memory(member), static_cast<float>(1 << member));
      cluster.start(member, push_pull(kSum));
    }
    cluster.settle();
    return cluster.memory(1)[0];
  };
  CHECK(round() == 3);
  cluster.drop(0);
  cluster.invite(rank);
  CHECK(round() == 2);
  std::ranges::fill(cluster.memory(rank), -1);
  cluster.start(rank, {.kind = wire::Request::INIT});
  cluster.settle();
  CHECK(cluster.pull(rank) == Floats(4, 2));
  cluster.admit(rank);
  CHECK(round() == static_cast<float>(2 + (1 << rank)));
  CHECK(cluster.memory(rank) == cluster.memory(1));

  cluster.invite(9);
  cluster.start(9, push_pull(kSum));
  CHECK_THROWS_WITH(cluster.settle(), Says("worker 9: it pushed before it entered"));
}

TEST_CASE("a job whose workers were all lost in mid-step goes on with a newcomer") {
  CoreCluster cluster({.workers = 2, .sizes = {2 * kChunkElements}});
  for (const int rank : {0, 1}) cluster.start(rank, push_pull(kSum));
  cluster.deliver(0);
  cluster.deliver_one(1, 0);
  cluster.shards[0].work(~0ULL);
  cluster.drop(1);
  cluster.drop(0);
  CHECK(cluster.shards[0].pending() == 0);
  cluster.invite(0);
  cluster.admit(0);
  CHECK(same_bytes(cluster.step(3, push_pull(kSum)),
                   test::random_floats(2 * kChunkElements, derive_seed(3, 0))));
}

TEST_CASE("a signal leaves a server time for a last checkpoint unless it is repeated") {
  using Action = StopSignal::Action;
  const auto at = [](double seconds) { return Time(Seconds(seconds)); };
  CHECK(StopSignal().advance(SIGTERM, at(1)) == Action::kGiveUp);
  StopSignal stop;
  stop.allow(Seconds(20));
  CHECK(stop.advance(0, at(100)) == Action::kServe);
  CHECK(stop.advance(SIGTERM, at(200)) == Action::kAskToStop);
  CHECK(stop.advance(SIGTERM, at(200.5)) == Action::kServe);
  CHECK(stop.advance(0, at(219)) == Action::kServe);
  CHECK(StopSignal(stop).advance(SIGINT, at(219)) == Action::kGiveUp);
  CHECK(stop.advance(0, at(221)) == Action::kGiveUp);
  CHECK(stop.first() == SIGTERM);
}

}  // namespace
}  // namespace paceline
