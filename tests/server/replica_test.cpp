#include <array>

#include "common/tensor/stored_chunk.h"
#include "server/shard_set.h"
#include "tests/server/core_cluster.h"
#include "tests/support/catch.h"
#include "worker/kvstore/exchange/collective_client.h"
#include "worker/kvstore/exchange/relay.h"

namespace paceline::test {
namespace {

// One shard with one key, first on server 0 with its backup on server 1, and two workers that share
// their memory with server 0. Every message is delivered by hand.
class BackedUpShard {
 public:
  static constexpr std::size_t kSize = 8;

  struct Worker {
    Client client;
    CollectiveClient collectives{1, true};
    Floats memory = Floats(kSize);
    std::shared_ptr<double[]> squares{new double[1]()};
  };

  explicit BackedUpShard(wire::Mode mode = wire::SYNC) {
    map_.add_shards()->add_backups()->set_server(1);
    map_.mutable_shards(0)->mutable_backups(0)->set_filled(true);
    const auto greeting = [&](int rank) {
      wire::ToMember message = welcome(rank, 2, 1, mode);
      *message.mutable_welcome()->mutable_shard_map() = map_;
      return message;
    };
    for (int rank = 0; rank < 3; ++rank) servers.emplace_back(greeting(rank));
    for (int rank = 0; rank < 2; ++rank) {
      Worker& worker = workers.emplace_back(Worker{Client(greeting(rank))});
      worker.client.declare(declaration({kSize}, 1));
      wire::Attachment attachment;
      attachment.set_job(1);
      attachment.set_worker(rank);
      servers[0].attach(attachment, std::as_writable_bytes(std::span(worker.memory)));
      worker.client.set_reach(0, 1);
    }
  }

  void start(int rank, float value, const KeyRequest& request, DType stored = DType::kFloat32) {
    Worker& worker = workers[rank];
    store_chunk(Floats(kSize, value), stored, worker.memory.data());
    const HostArray<float> array{worker.memory.data(), SharedAddress(), stored};
    worker.client.start({request,
                         {.source = {array.data, array.address, stored},
                          .target = array,
                          .squares = worker.squares}});
  }

  void send_requests(int rank) {
    Worker& worker = workers[rank];
    while (auto request = worker.collectives.next_request(0)) {
      worker.client.stamp(0, request->header);
      primary().receive(std::move(*request));
    }
    while (auto request = worker.client.next_request(0)) primary().receive(std::move(*request));
    primary().work(~0ULL);
  }

  // Returns how many records there were.
  int send_log() {
    const std::uint32_t rank = map_.shards(0).backups(0).server();
    int count = 0;
    while (auto packet = primary().next_records(rank)) {
      wire::LogRecords records;
      records.ParseFromString(packet->header.log());
      count += records.records_size();
      servers[rank].receive(std::move(*packet));
      servers[rank].work(~0ULL);
      for (const wire::ToWorker& answer : servers[rank].take_answers())
        primary().receive(rank, answer);
      primary().work(~0ULL);
    }
    return count;
  }

  void send_replies(int rank) {
    while (const auto reply = primary().next_reply(rank)) {
      workers[rank].client.receive(0, *reply);
      if (reply->header.has_collective()) workers[rank].collectives.receive(0, *reply);
    }
  }

  void settle() {
    for (const int rank : {0, 1}) send_requests(rank);
    send_log();
    for (const int rank : {0, 1}) send_replies(rank);
  }

  // The backup takes over, with a new one on the next server. The old primary is not told.
  void fail_over() {
    wire::ShardMap::Placement& placement = *map_.mutable_shards(0);
    wire::ShardMap::Backup& backup = *placement.mutable_backups(0);
    map_.set_version(map_.version() + 1);
    placement.set_primary(backup.server());
    placement.set_epoch(map_.version());
    backup.set_server(backup.server() + 1);
    backup.set_epoch(map_.version());
    backup.set_filled(false);
    if (backup.server() == servers.size()) servers.emplace_back(welcome_of_spare());
    wire::ToMember order;
    *order.mutable_shard_map() = map_;
    for (const std::uint32_t rank : {placement.primary(), backup.server()})
      servers[rank].on_order(order);
    for (Worker& worker : workers) {
      worker.client.set_reach(0, 0);
      worker.client.begin_epoch(0, map_.version());
      worker.collectives.begin_epoch(0);
    }
  }

  void all_reduce(int rank, const std::string& name, std::int64_t& value, bool partial = false) {
    wire::Collective call;
    call.set_name(name);
    call.set_kind(wire::Collective::SUM);
    call.set_partial(partial);
    workers[rank].collectives.start(call, std::as_writable_bytes(std::span(&value, 1)));
  }

  ShardSet& primary() { return servers[map_.shards(0).primary()]; }

  std::deque<ShardSet> servers;
  std::deque<Worker> workers;

 private:
  wire::ToMember welcome_of_spare() const {
    wire::ToMember message = welcome(static_cast<int>(servers.size()), 2, 1);
    *message.mutable_welcome()->mutable_shard_map() = map_;
    return message;
  }

  wire::ShardMap map_;
};

constexpr Optimizer kPlainDescent{.learning_rate = 1};

Floats all(float value) { return Floats(BackedUpShard::kSize, value); }

TEST_CASE("no worker sees a round before the backup has it") {
  BackedUpShard job;
  job.settle();
  for (const int rank : {0, 1}) {
    job.start(rank, 2, push_pull(kPlainDescent));
    job.send_requests(rank);
  }
  CHECK_FALSE(job.primary().next_reply(0));
  CHECK(job.workers[0].memory == all(2));
  CHECK(job.send_log() == 1);
  CHECK(job.workers[0].memory == all(-4));
}

TEST_CASE("a primary that was given up gets no answer from its backup and changes nothing") {
  BackedUpShard job;
  job.settle();
  for (const int rank : {0, 1}) {
    job.start(rank, 2, push_pull(kPlainDescent));
    job.send_requests(rank);
  }
  job.fail_over();
  job.servers[1].receive(job.servers[0].next_records(1).value());
  job.servers[1].work(~0ULL);
  CHECK(job.servers[1].take_answers().empty());
  job.settle();
  CHECK(job.workers[1].memory == all(-4));
}

TEST_CASE("a held sum is answered again with its squares and applied after any number of losses") {
  BackedUpShard job;
  job.settle();
  KeyRequest request{
      .kind = wire::Request::PUSH, .optimizer = kPlainDescent, .phase = Phase::kHold};
  for (const int rank : {0, 1}) job.start(rank, 3, request);
  for (const int rank : {0, 1}) job.send_requests(rank);
  job.send_log();
  job.send_replies(0);
  for (int losses = GENERATE(1, 2); losses > 0; --losses) {
    job.fail_over();
    job.send_log();
  }
  REQUIRE(job.workers[1].squares[0] == 0);
  job.settle();
  CHECK(job.workers[1].squares[0] == 36 * BackedUpShard::kSize);
  request = push_pull(kPlainDescent);
  request.weight = 0;
  request.phase = Phase::kApply;
  request.factor = 0.5F;
  for (const int rank : {0, 1}) job.start(rank, 9, request);
  job.settle();
  CHECK(job.workers[1].memory == all(-3));
}

TEST_CASE("a push that is too large for float16 is refused, also if its server is lost") {
  BackedUpShard job;
  job.settle();
  const DType stored = GENERATE(DType::kFloat32, DType::kBFloat16);
  const auto push_and_fail_over = [&] {
    job.start(0, 1e6F, push_pull({.rule = UpdateRule::kAssign}, DType::kFloat16), stored);
    job.send_requests(0);
    job.fail_over();
    job.settle();
  };
  CHECK_THROWS_WITH(push_and_fail_over(), Says("worker 0's gradient") && Says("float16"));
}

TEST_CASE("the largest reply in float16 is not taken for a push that is too large") {
  BackedUpShard job;
  job.settle();
  const DType stored = GENERATE(DType::kFloat32, DType::kBFloat16);
  const KeyRequest sum = push_pull({.rule = UpdateRule::kAssign}, DType::kFloat16);
  job.start(0, 65280, sum, stored);
  job.start(1, 224, sum, stored);
  for (const int rank : {0, 1}) job.send_requests(rank);
  job.send_log();
  job.fail_over();
  job.settle();
  Floats spare(BackedUpShard::kSize);
  CHECK(load_chunk(job.workers[0].memory, stored, spare)[0] ==
        (stored == DType::kFloat32 ? 65504 : 65536));
}

TEST_CASE("a new server does not take a request that was sent to the last one at its port") {
  wire::ToMember greeting = welcome(0, 1, 1);
  wire::ShardMap& map = *greeting.mutable_welcome()->mutable_shard_map();
  map.add_servers();
  map.add_shards();
  Client client(greeting);
  client.declare(declaration({8}, 1));
  map.set_version(2);
  map.mutable_servers(0)->set_since(2);
  map.mutable_shards(0)->set_primary(1);
  map.mutable_shards(0)->set_epoch(1);
  ShardSet server(greeting);
  CHECK_THROWS_AS(server.receive(client.next_request(0).value()), StrayMessage);
  CHECK_FALSE(server.has_received_from(0));
}

TEST_CASE("a host's sum that is sent again is not added up again") {
  BackedUpShard job;
  job.settle();
  Floats own = all(1);
  const Floats other = all(2);
  const auto relay = std::make_shared<Relay>(Relay{.end_chunk = 1,
                                                   .stands_in_for = 1,
                                                   .sources = {{own.data()}, {other.data()}},
                                                   .sum = own.data()});
  job.workers[0].client.start(
      {push_pull(kPlainDescent), {.source = {own.data()}, .target = {own.data()}}, 0, relay});
  job.send_requests(0);
  job.fail_over();
  job.settle();
  CHECK(own == all(-3));
}

TEST_CASE("a partial all-reduce still counts what was added before a failover") {
  BackedUpShard job(wire::ASYNC);
  std::array<std::int64_t, 2> values{5, 7};
  job.all_reduce(0, "so far", values[0], true);
  job.settle();
  for (int losses = GENERATE(1, 2); losses > 0; --losses) {
    job.fail_over();
    job.send_log();
  }
  job.all_reduce(1, "so far", values[1], true);
  job.settle();
  CHECK(values == std::array<std::int64_t, 2>{5, 12});
}

TEST_CASE("answers of all-reduces are forgotten once they have arrived") {
  BackedUpShard job;
  std::int64_t never_answered = 0;
  job.all_reduce(0, "late", never_answered);
  for (int call = 0; call < 50; ++call) {
    std::array<std::int64_t, 2> values{1, call};
    for (const int rank : {0, 1}) job.all_reduce(rank, std::to_string(call), values[rank]);
    job.settle();
    REQUIRE(values[0] == call + 1);
  }
  job.fail_over();
  // The keys, the last answer, the one chunk, and the end.
  CHECK(job.send_log() == 4);
}

TEST_CASE("any worker that initialises a key declares it, and servers take it once") {
  BackedUpShard job;
  const bool first_is_lost = GENERATE(false, true);
  job.start(1, 4, {.kind = wire::Request::INIT});
  job.send_requests(1);
  if (!first_is_lost) job.send_requests(0);
  CHECK(job.send_log() == 2);
  job.send_replies(1);
  job.start(1, 0, {});
  job.send_requests(1);
  CHECK(job.workers[1].memory == all(4));
}

}  // namespace
}  // namespace paceline::test
