#include "worker/kvstore/exchange/host_rounds.h"

#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "common/tensor/stored_chunk.h"
#include "tests/server/core_cluster.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

using Sizes = std::vector<std::uint64_t>;
const Sizes kSizes{1, 13 * kChunkElements + 5, 700, kChunkElements};

// The cores of a job whose hosts have `counts` workers, with every message delivered by hand.
class Hosts {
 public:
  struct Worker {
    Client client;
    std::optional<HostRounds> rounds;
    std::vector<int> peers;
    Floats memory;  // all keys, and then as much again to spare
    Floats residual;
    std::vector<std::uint32_t> finished;
    std::map<std::uint32_t, std::shared_ptr<double[]>> squares;  // by key
    DType source_type = DType::kFloat32;
    DType target_type = DType::kFloat32;
  };

  // With `shared`, server 0 reaches the workers' memory.
  Hosts(const std::vector<int>& counts, int servers, bool shared = false, Sizes sizes = kSizes)
      : sizes_(std::move(sizes)) {
    for (const std::uint64_t size : sizes_) starts_.push_back(starts_.back() + size);
    const int total = std::accumulate(counts.begin(), counts.end(), 0);
    for (int rank = 0; rank < servers; ++rank) shards_.emplace_back(welcome(rank, total, servers));
    for (const int count : counts) {
      std::vector<int> ranks(count);
      std::iota(ranks.begin(), ranks.end(), static_cast<int>(workers.size()));
      for (const int rank : ranks) add(welcome(rank, total, servers), ranks);
    }
    for (int rank = 0; rank < total; ++rank) share(rank, shared);
    settle(0);
  }

  std::span<float> values(int rank, std::uint32_t key) {
    return std::span(workers[rank].memory).subspan(starts_[key], sizes_[key]);
  }
  Floats values(int rank) const {
    return {workers[rank].memory.begin(),
            workers[rank].memory.begin() + std::ssize(workers[rank].residual)};
  }
  void fill(int rank, std::uint64_t seed) {
    std::ranges::copy(random_floats(starts_.back(), derive_seed(seed, rank)),
                      workers[rank].memory.begin());
  }

  // In place. Odd keys have no other spare array, as when the store has copied their values.
  void start(int rank, std::uint32_t key, KeyRequest request) {
    Worker& worker = workers[rank];
    request.key = key;
    float* data = values(rank, key).data();
    const SharedAddress address{0, starts_[key] * sizeof(float)};
    const std::uint64_t spare = starts_[key] + (key % 2 == 0 ? starts_.back() : 0);
    worker.squares[key].reset(new double[count_slices(sizes_[key]) * kSliceChunks]());
    const Buffers buffers{.source = {data, address, worker.source_type},
                          .target = {data, address, worker.target_type},
                          .spare = {&worker.memory[spare], SharedAddress{0, spare * sizeof(float)}},
                          .residual = &worker.residual[starts_[key]],
                          .squares = worker.squares[key]};
    for (std::uint32_t slice = 0; slice < count_slices(sizes_[key]); ++slice) {
      const Transfer transfer{request, buffers, slice};
      worker.rounds ? worker.rounds->start(transfer) : worker.client.start(transfer);
    }
  }

  // Changes how the worker's chunks are stored, which may round them.
  void convert(int rank, DType from, DType to) {
    Floats spare(kChunkElements);
    for (std::uint32_t key = 0; key < sizes_.size(); ++key) {
      for (std::span<float> rest = values(rank, key); !rest.empty();) {
        const std::span<float> room = rest.first(std::min(rest.size(), spare.size()));
        const std::span<const float> loaded = load_chunk(room, from, spare);
        store_chunk(Floats(loaded.begin(), loaded.end()), to, room.data());
        rest = rest.subspan(room.size());
      }
    }
  }

  // Every worker pushes every key, in an order and at times that follow from `seed`.
  void step(std::uint64_t seed, const std::function<KeyRequest(int rank)>& request_of) {
    std::vector<std::pair<int, std::uint32_t>> pushes;
    for (int rank = 0; rank < std::ssize(workers); ++rank) {
      workers[rank].finished.clear();
      for (std::uint32_t key = 0; key < sizes_.size(); ++key) pushes.emplace_back(rank, key);
    }
    for (Random random(seed); !pushes.empty();) {
      const auto next = pushes.begin() + static_cast<std::ptrdiff_t>(random.below(pushes.size()));
      start(next->first, next->second, request_of(next->first));
      pushes.erase(next);
      for (auto turns = random.below(6); turns > 0; --turns)
        turn(static_cast<int>(random.below(workers.size())));
    }
    settle(seed);
    std::size_t slices = 0;
    for (const std::uint64_t size : sizes_) slices += count_slices(size);
    for (const Worker& worker : workers) REQUIRE(worker.finished.size() == slices);
  }

  void settle(std::size_t first) {
    for (bool busy = true; std::exchange(busy, false);) {
      for (std::size_t i = 0; i < workers.size(); ++i) {
        busy = turn(static_cast<int>((first + i) % workers.size())) || busy;
      }
    }
  }

  // Passes one of the worker's messages each way with each peer. Returns whether there was any.
  bool turn(int rank) {
    Worker& worker = workers[rank];
    bool busy = worker.rounds && pass_messages(worker);
    for (int server = 0; server < std::ssize(shards_); ++server) {
      if (auto request = worker.client.next_request(server)) {
        count(*request);
        if (!request->header.requests().empty())
          sent_keys.push_back(request->header.requests(0).key());
        shards_[server].receive(std::move(*request));
        shards_[server].work(~0ULL);
        busy = true;
      }
      const auto reply = shards_[server].next_reply(rank);
      if (!reply) continue;
      count(*reply);
      for (const SliceId slice : worker.client.receive(server, *reply)) {
        worker.rounds ? worker.rounds->on_answered(slice) : worker.finished.push_back(slice.key);
      }
      busy = true;
    }
    return busy;
  }

  bool pass_messages(Worker& worker) {
    bool busy = false;
    for (const int peer : worker.peers) {
      const auto message = worker.rounds->next_message(peer);
      if (!message) continue;
      workers[peer].rounds->receive(*message);
      busy = true;
    }
    for (const Transfer& transfer : worker.rounds->take_transfers()) worker.client.start(transfer);
    for (const SliceId slice : worker.rounds->take_finished()) worker.finished.push_back(slice.key);
    return busy;
  }

  std::deque<Worker> workers;
  std::uint64_t words_on_the_wire = 0;
  std::vector<std::uint32_t> sent_keys;  // the first of each message

 private:
  void add(wire::ToMember greeting, const std::vector<int>& peers) {
    Worker& worker = workers.emplace_back(Worker{.client = Client(greeting),
                                                 .peers = peers,
                                                 .memory = Floats(2 * starts_.back()),
                                                 .residual = Floats(starts_.back())});
    const wire::Declaration keys = declaration(sizes_, static_cast<int>(shards_.size()));
    worker.client.declare(keys);
    if (peers.size() == 1) return;
    for (const int rank : peers) greeting.mutable_welcome()->add_host_peers()->set_rank(rank);
    worker.rounds.emplace(greeting.welcome()).declare(keys);
  }

  void share(int rank, bool with_server) {
    const auto memory = std::as_writable_bytes(std::span(workers[rank].memory));
    for (const int peer : workers[rank].peers) {
      if (peer != rank) workers[peer].rounds->attach(rank, 0, memory);
    }
    if (!with_server) return;
    wire::Attachment attachment;
    attachment.set_job(1);
    attachment.set_worker(rank);
    shards_[0].attach(attachment, memory);
    workers[rank].client.set_reach(0, 1);
  }

  template <typename Header>
  void count(const Packet<Header>& packet) {
    for (const Payload& payload : packet.payloads) words_on_the_wire += payload.values.size();
  }

  Sizes sizes_;
  std::deque<Shard> shards_;
  Sizes starts_{0};
};

// Three steps with uneven weights, some of them zero. Returns what all workers end with.
Floats train(Hosts hosts, KeyRequest request, std::uint64_t timing) {
  for (std::uint64_t step = 0; step < 3; ++step) {
    for (int rank = 0; rank < std::ssize(hosts.workers); ++rank) hosts.fill(rank, step);
    hosts.step(derive_seed(timing, step), [&](int rank) {
      request.weight = step == 1 && rank < 3 ? 0 : static_cast<double>((rank + step) % 4);
      return request;
    });
  }
  for (int rank = 1; rank < std::ssize(hosts.workers); ++rank) {
    CHECK(same_bytes(hosts.values(rank), hosts.values(0)));
  }
  return hosts.values(0);
}

double widest_gap(const Floats& a, const Floats& b) {
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const double difference = std::abs(a[i] - b[i]);
    if (!(difference <= largest)) largest = difference;
  }
  return largest;
}

TEST_CASE("hosts of unequal counts get the result of lone workers whatever the timing") {
  KeyRequest request =
      push_pull(GENERATE(kSum, kMomentum), GENERATE(DType::kFloat32, DType::kFloat16));
  request.mean = GENERATE(false, true);
  const Floats reduced = train({{3, 1, 2}, 2}, request, 1);
  CHECK(widest_gap(reduced, train({{1, 1, 1, 1, 1, 1}, 2}, request, 1)) <
        (request.coding == Coding::kFloat32 ? 1e-5 : 0.03));
  CHECK(same_bytes(reduced, train({{3, 1, 2}, 3, true}, request, 2)));
  CHECK(same_bytes(reduced, train({{3, 1, 2}, 1}, request, 3)));
}

TEST_CASE("the types that workers store their chunks in only round those chunks") {
  constexpr DType kWide = DType::kFloat32;
  const int seed = GENERATE(range(0, 24));
  Random random(seed);
  const auto any_type = [&] { return static_cast<DType>(random.below(3)); };
  KeyRequest request = push_pull(kMomentum, any_type());
  std::vector<std::pair<DType, DType>> types(3);
  for (auto& [source, target] : types) source = any_type(), target = any_type();
  CAPTURE(seed);
  Hosts plain({2, 1}, 2, seed % 2 == 0);
  Hosts stored({2, 1}, 2, seed % 2 == 0);
  for (int rank = 0; rank < 3; ++rank) {
    for (Hosts* hosts : {&plain, &stored}) {
      hosts->fill(rank, seed);
      hosts->convert(rank, kWide, types[rank].first);
    }
    plain.convert(rank, types[rank].first, kWide);
    std::tie(stored.workers[rank].source_type, stored.workers[rank].target_type) = types[rank];
  }
  plain.step(seed, [&](int) { return request; });
  stored.step(seed + 1, [&](int) { return request; });
  for (int rank = 0; rank < 3; ++rank) {
    plain.convert(rank, kWide, types[rank].second);
    for (Hosts* hosts : {&plain, &stored}) hosts->convert(rank, types[rank].second, kWide);
    CHECK(same_bytes(stored.values(rank), plain.values(rank)));
  }
}

TEST_CASE("a key of several slices is summed whole by hosts and servers") {
  Hosts hosts({2, 1}, 3, true, {5, kSliceElements + 9 * kChunkElements + 1});
  for (int step = 0; step < 2; ++step) {
    Floats expected(hosts.values(0).size());
    for (int rank = 0; rank < 3; ++rank) {
      hosts.fill(rank, step);
      std::ranges::transform(expected, hosts.values(rank), expected.begin(), std::plus());
    }
    hosts.step(step, [](int) { return push_pull(kSum); });
    for (int rank = 0; rank < 3; ++rank) CHECK(same_bytes(hosts.values(rank), expected));
  }
}

TEST_CASE("a host sends and gets each value once however many workers it has") {
  const int count = GENERATE(1, 2, 5);
  Hosts hosts({count, count}, 2);
  for (int rank = 0; rank < 2 * count; ++rank) std::ranges::fill(hosts.workers[rank].memory, rank);
  hosts.step(count, [](int) { return push_pull(kSum); });
  CHECK(hosts.words_on_the_wire == 4 * hosts.values(0).size());
  CHECK(same_bytes(hosts.values(1), Floats(hosts.values(1).size(), count * (2 * count - 1))));
}

TEST_CASE("a worker that only pushes relays the reply to those that pull") {
  Hosts hosts({2}, 1);
  for (Hosts::Worker& worker : hosts.workers) std::ranges::fill(worker.memory, 1);
  hosts.step(0, [](int rank) {
    KeyRequest request = push_pull(kSum);
    if (rank == 0) request.kind = wire::Request::PUSH;
    return request;
  });
  CHECK(same_bytes(hosts.values(1), Floats(hosts.values(1).size(), 2)));
  CHECK(hosts.values(0, 0)[0] == 1);
  CHECK(hosts.values(0, 2)[0] == 1);
}

TEST_CASE("an overwrite counts the pushes that a peer has relayed") {
  Hosts hosts({2}, 1);
  for (const int step : {0, 1, 2}) hosts.step(step, [](int) { return push_pull(kSum); });
  for (Hosts::Worker& worker : hosts.workers) {
    worker.rounds->start({.request = {.kind = wire::Request::INIT}});
    CHECK(worker.rounds->take_transfers().at(0).request.step == 3U);
  }
}

TEST_CASE("a host compresses the sum of its workers as one worker would") {
  KeyRequest request = push_pull(kSum);
  request.coding = Coding::kTwoBit;
  request.threshold = 0.5F;
  Hosts hosts({2}, 1);
  for (const float expected : {0.0F, 0.5F}) {
    for (Hosts::Worker& worker : hosts.workers) std::ranges::fill(worker.memory, 0.2F);
    hosts.step(0, [&](int) { return request; });
    CHECK(same_bytes(hosts.values(0), Floats(hosts.values(0).size(), expected)));
  }
}

TEST_CASE("an urgent key overtakes a large one that a host has begun to send") {
  Hosts hosts({2}, 1);
  const auto push = [&](std::uint32_t key, int priority) {
    KeyRequest request = push_pull(kSum);
    request.priority = priority;
    for (const int rank : {0, 1}) hosts.start(rank, key, request);
    for (const int rank : {0, 1, 0}) hosts.pass_messages(hosts.workers[rank]);
    hosts.sent_keys.clear();
    for (const int rank : {0, 1}) hosts.turn(rank);
    return hosts.sent_keys;
  };
  CHECK(push(1, 0) == std::vector<std::uint32_t>{1, 1});
  CHECK(std::ranges::count(push(2, 1), 2) == 1);
}

TEST_CASE("a value that is not finite is traced to its worker or reported to all") {
  Hosts hosts({3, 1}, 1);
  KeyRequest request = push_pull(kMomentum);
  const int culprit = GENERATE(0, 1, 2);
  hosts.values(culprit, 1).back() = std::numeric_limits<float>::infinity();
  SECTION("as an error") {
    CHECK_THROWS_WITH(hosts.step(0, [&](int) { return request; }),
                      Says(fmt::format("worker {} pushed a NaN", culprit)));
  }
  SECTION("as an overflow") {
    request.optimizer.skips_overflow = true;
    request.kind = wire::Request::PUSH;
    request.phase = Phase::kHold;
    hosts.step(0, [&](int) { return request; });
    const std::size_t last = (kSizes[1] - 1) / kChunkElements;
    for (Hosts::Worker& worker : hosts.workers) CHECK(worker.squares[1].get()[last] == HUGE_VAL);
  }
}

TEST_CASE("every worker of a host learns the squares of every chunk and gets the clipped step") {
  const Sizes sizes{5, kSliceElements + 9 * kChunkElements};
  Hosts hosts({3, 1}, 2, GENERATE(false, true), sizes);
  for (int rank = 0; rank < 4; ++rank) {
    for (const std::uint32_t key : {0, 1}) std::ranges::fill(hosts.values(rank, key), 2 * rank);
  }
  KeyRequest request{.kind = wire::Request::PUSH,
                     .optimizer = {.learning_rate = 1},
                     .per_worker = true,
                     .phase = Phase::kHold};
  hosts.step(0, [&](int) { return request; });
  for (Hosts::Worker& worker : hosts.workers) {
    CHECK(worker.squares[0][0] == 9 * 5);
    const std::span squares(worker.squares[1].get(), sizes[1] / kChunkElements);
    CHECK(std::ranges::count(squares, 9 * kChunkElements) == std::ssize(squares));
  }
  request.kind = wire::Request::PUSH_PULL;
  request.weight = 0;
  request.phase = Phase::kApply;
  request.factor = 0.5F;
  hosts.step(1, [&](int) { return request; });
  for (int rank = 0; rank < 4; ++rank) CHECK((hosts.values(rank) == Floats(5 + sizes[1], -1.5F)));
}

TEST_CASE("workers of one host that disagree on an update are named") {
  Hosts hosts({2}, 1);
  CHECK_THROWS_WITH(hosts.step(0, [](int rank) { return push_pull(rank == 0 ? kSum : kMomentum); }),
                    Says("workers disagree") && Says("worker 0 asks") && Says("worker 1 asks"));
}

TEST_CASE("a push does not wait for a worker of its host that has left") {
  Hosts hosts({3}, 1);
  const int leaver = GENERATE(0, 1, 2);
  const std::uint32_t key = GENERATE(0U, 1U);
  const bool leaves_first = GENERATE(false, true);
  const auto run = [&] {
    hosts.workers[leaver].rounds->leave();
    if (leaves_first) hosts.settle(0);
    hosts.start((leaver + 1) % 3, key, push_pull(kSum));
    hosts.settle(0);
  };
  CHECK_THROWS_WITH(run(), Says(fmt::format("worker {} has finished", leaver)));
}

}  // namespace
}  // namespace paceline::test
