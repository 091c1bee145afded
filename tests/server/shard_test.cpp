#include "server/shard.h"

#include <cmath>
#include <functional>
#include <limits>

#include "tests/server/core_cluster.h"
#include "tests/support/catch.h"
#include "tests/support/messages.h"
#include "worker/kvstore/exchange/client.h"

namespace paceline {
namespace {

using test::Floats;
using test::kSum;

constexpr Optimizer kHalfMomentum{.learning_rate = 1, .momentum = 0.5F};

// One server and its workers, with every key at zero.
struct Rig {
  Shard shard;
  std::vector<Client> clients;
  std::vector<std::vector<Floats>> buffers;  // by worker and key

  Rig(int workers, const std::vector<std::uint64_t>& sizes, wire::Mode mode = wire::SYNC)
      : shard(test::welcome(0, workers, 1, mode)), buffers(workers) {
    for (int rank = 0; rank < workers; ++rank) {
      clients.emplace_back(test::welcome(rank, workers, 1, mode))
          .declare(test::declaration(sizes, 1));
      for (const std::uint64_t size : sizes) buffers[rank].emplace_back(size);
    }
    deliver(0);
  }

  void start(int rank, float value, const KeyRequest& request) {
    Floats& buffer = buffers[rank][request.key];
    std::ranges::fill(buffer, value);
    clients[rank].start({request, {.source = {buffer.data()}, .target = {buffer.data()}}});
  }

  void deliver(int rank) {
    while (auto request = clients[rank].next_request(0)) shard.receive(std::move(*request));
  }

  void settle() {
    for (int rank = 0; rank < std::ssize(clients); ++rank) deliver(rank);
    shard.work(~0ULL);
    for (int rank = 0; rank < std::ssize(clients); ++rank) {
      while (const auto reply = shard.next_reply(rank)) clients[rank].receive(0, *reply);
    }
  }

  // Every worker pushes its value with its weight to key 0. Returns the result.
  float round(const std::vector<std::pair<float, double>>& pushes, const Optimizer& optimizer,
              bool mean = false) {
    for (int rank = 0; rank < std::ssize(pushes); ++rank) {
      start(rank, pushes[rank].first,
            {.kind = wire::Request::PUSH_PULL,
             .weight = pushes[rank].second,
             .mean = mean,
             .optimizer = optimizer});
    }
    settle();
    return buffers[0][0].back();
  }
};

TEST_CASE("a round is the weighted sum or mean and weight zero changes nothing") {
  Rig rig(3, {kChunkElements + 5});
  CHECK(rig.round({{1, 1}, {2, 1}, {4, 1}}, kSum) == 7);
  CHECK(rig.round({{1, 3}, {5, 1}, {99, 0}}, kSum, true) == 2);
  CHECK(rig.round({{9, 0}, {9, 0}, {9, 0}}, kHalfMomentum, true) == 2);
  CHECK(rig.round({{1, 1}, {1, 1}, {1, 1}}, {.learning_rate = 1, .rescale = -2}) == 8);
  CHECK(rig.shard.pending() == 0);
}

TEST_CASE("momentum lasts through a change of rate and restarts with another rule") {
  Rig rig(1, {3});
  CHECK(rig.round({{1, 1}}, kHalfMomentum) == -1);
  CHECK(rig.round({{1, 1}}, {.learning_rate = 2, .momentum = 0.5F}) == -4);
  CHECK(rig.round({{1, 1}}, {UpdateRule::kNag, 1, 0.5F}) == -5.5F);
}

TEST_CASE("a chunk is answered as soon as its own pushes are in") {
  Rig rig(2, {3 * kChunkElements});
  for (const int rank : {0, 1}) rig.start(rank, 1, {.kind = wire::Request::PUSH_PULL});
  rig.deliver(0);
  rig.shard.work(~0ULL);
  CHECK_FALSE(rig.shard.next_reply(0));
  rig.shard.receive(*rig.clients[1].next_request(0));
  rig.shard.work(~0ULL);
  CHECK(rig.shard.next_reply(0)->payloads.size() == 1);
  CHECK_FALSE(rig.shard.next_reply(0));
}

TEST_CASE("an urgent key overtakes in pushes and in replies") {
  Rig rig(1, {4 * kChunkElements, kChunkElements, kChunkElements});
  Client& client = rig.clients[0];
  rig.start(0, 1, {.kind = wire::Request::PUSH_PULL, .key = 0, .priority = -5});
  rig.shard.receive(*client.next_request(0));
  rig.start(0, 1, {.kind = wire::Request::PUSH_PULL, .key = 1, .priority = -1});
  const auto second = client.next_request(0);
  CHECK(second->header.requests(0).key() == 1);
  rig.shard.receive(*second);
  rig.deliver(0);
  CHECK(rig.shard.work(1));
  CHECK(rig.shard.next_reply(0)->header.replies(0).key() == 1);
  rig.shard.work(~0ULL);
  CHECK(rig.shard.next_reply(0)->header.replies(0).key() == 0);
  rig.start(0, 1, {.kind = wire::Request::PUSH_PULL, .key = 2});
  rig.deliver(0);
  rig.shard.work(~0ULL);
  CHECK(rig.shard.next_reply(0)->header.replies(0).key() == 2);
}

TEST_CASE("small keys share a message in both directions") {
  Rig rig(1, std::vector<std::uint64_t>(50, 100));
  for (std::uint32_t key = 0; key < 50; ++key) rig.start(0, 1, {wire::Request::PUSH_PULL, key});
  const auto request = rig.clients[0].next_request(0);
  CHECK(request->payloads.size() == 50);
  rig.shard.receive(*request);
  rig.shard.work(~0ULL);
  CHECK(rig.shard.next_reply(0)->payloads.size() == 50);
}

TEST_CASE("the messages of a large shard hold a 256th of it in both directions") {
  Rig rig(1, {2 * 256 * kChunkElements});
  rig.start(0, 1, {wire::Request::PUSH_PULL});
  const auto request = rig.clients[0].next_request(0);
  CHECK(request->header.requests(0).chunks_size() == 2);
  rig.shard.receive(*request);
  rig.deliver(0);
  rig.shard.work(~0ULL);
  CHECK(rig.shard.next_reply(0)->payloads.size() == 2);
}

TEST_CASE("an async reply is a copy that later updates cannot change") {
  Rig rig(2, {8}, wire::ASYNC);
  std::vector<Packet<wire::ToWorker>> replies;
  for (const int rank : {0, 1}) {
    rig.start(rank, 1, {.kind = wire::Request::PUSH_PULL, .optimizer = {.learning_rate = 1}});
    rig.deliver(rank);
    rig.shard.work(~0ULL);
    replies.push_back(*rig.shard.next_reply(rank));
  }
  CHECK(replies[0].payloads[0].values[0] == -1);
  CHECK(replies[1].payloads[0].values[0] == -2);
}

TEST_CASE("a gradient that is not finite is named and never reaches weights or momentum") {
  using Limits = std::numeric_limits<float>;
  const float poison = GENERATE(Limits::quiet_NaN(), Limits::infinity());
  Rig rig(3, {100});
  REQUIRE(rig.round({{1, 1}, {0, 1}, {0, 1}}, kHalfMomentum) == -1);
  CHECK_THROWS_WITH(rig.round({{1, 1}, {poison, 1}, {1, 1}}, kHalfMomentum),
                    Says("worker 1 pushed a NaN or an infinity for key 'key0' in step 1"));
  wire::ToMember finish;
  finish.mutable_finish()->set_send_weights(true);
  const auto packets = rig.shard.on_order(finish);
  CHECK(std::ranges::equal(packets.front().payloads.front().values, Floats(100, -1)));
  CHECK(packets.back().header.shard().most_updates() == 1);
}

TEST_CASE("a sum that overflows is refused but a plain sum lets anything pass") {
  CHECK_THROWS_WITH(Rig(2, {4}).round({{3e38F, 1}, {3e38F, 1}}, kHalfMomentum), Says("overflows"));
  CHECK(std::isinf(Rig(2, {4}).round({{3e38F, 1}, {3e38F, 1}}, kSum)));
}

TEST_CASE("workers that disagree on the optimizer are named") {
  Rig rig(2, {4});
  rig.start(0, 1, {.kind = wire::Request::PUSH, .optimizer = kHalfMomentum});
  rig.start(1, 1, {.kind = wire::Request::PUSH, .optimizer = kSum});
  CHECK_THROWS_WITH(rig.settle(), Says("SGD (rate 1") && Says("worker 1 asks for the sum with no"));
}

TEST_CASE("a round that a departed worker can never join is an error") {
  wire::ToMember left;
  left.mutable_worker_left()->set_rank(1);
  Rig before(2, {4});
  before.shard.on_order(left);
  before.start(0, 1, {.kind = wire::Request::PUSH});
  CHECK_THROWS_WITH(before.settle(), Says("worker 1 has finished"));
  Rig after(2, {4});
  after.start(0, 1, {.kind = wire::Request::PUSH});
  after.settle();
  CHECK_THROWS_WITH(after.shard.on_order(left), Says("push number 1 of key 'key0'"));
}

TEST_CASE("no number in a request is trusted") {
  using Damage = std::function<void(Packet<wire::ToServer>&, wire::Request&)>;
  const auto [damage, text] = GENERATE(table<Damage, std::string>({
      {[](auto& packet, auto&) { packet.header.mutable_stamp()->set_job(2); }, "another job"},
      {[](auto& packet, auto&) { packet.header.set_worker(9); }, "another job"},
      {[](auto& packet, auto&) { packet.header.mutable_stamp()->set_sequence(7); }, "were lost"},
      {[](auto& packet, auto&) { packet.payloads.clear(); }, "frame is missing"},
      {[](auto& packet, auto&) { packet.payloads.emplace_back(); }, "belong to no chunk"},
      {[](auto&, auto& request) { request.set_key(5); }, "never initialised"},
      {[](auto&, auto& request) { request.set_chunks(0, 1); }, "not on this server"},
      {[](auto&, auto& request) { request.set_round(3); }, "out of turn"},
      {[](auto&, auto& request) { request.set_weight(-1); }, "a weight of -1"},
      {[](auto&, auto& request) { request.set_stands_in_for(~0U); }, "stands in for"},
      {[](auto&, auto& request) { request.set_coding(wire::FLOAT16); }, "wrong size"},
      {[](auto&, auto& request) { request.set_coding(wire::TWO_BIT); }, "a threshold of 0"},
      {[](auto&, auto& request) { request.set_coding(wire::Coding(9)); }, "unknown coding 9"},
      {[](auto&, auto& request) { request.set_reply_coding(wire::TWO_BIT); }, "cannot be 2bit"},
      {[](auto&, auto& request) { request.mutable_target()->set_segment(1); }, "unknown shared"},
      {[](auto&, auto& request) { request.mutable_source()->set_offset(52); }, "does not fit"},
      {[](auto&, auto& request) { request.mutable_target()->set_offset(~3ULL); }, "does not fit"},
  }));
  Floats shared(16);
  Rig rig(1, {4});
  wire::Attachment attachment;
  attachment.set_job(1);
  rig.shard.attach(attachment, std::as_writable_bytes(std::span(shared)));
  rig.start(0, 1, {.kind = wire::Request::PUSH_PULL});
  auto packet = *rig.clients[0].next_request(0);
  damage(packet, *packet.header.mutable_requests(0));
  CHECK_THROWS_WITH(rig.shard.receive(packet), Says(text));
}

TEST_CASE("a shard larger than memory is refused before it is allocated") {
  Shard shard(test::welcome(0, 1, 1), 1000);
  Client client(test::welcome(0, 1, 1));
  client.declare(test::declaration({1ULL << 33}, 1));
  CHECK_THROWS_WITH(shard.receive(*client.next_request(0)), Says("takes 34.4 GB, and only 1.0 kB"));
}

}  // namespace
}  // namespace paceline
