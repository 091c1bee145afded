// A server's arithmetic: coded values, several threads and stale gradients.

#include <cmath>
#include <functional>

#include "common/tensor/update_kernels.h"
#include "server/staleness.h"
#include "tests/server/core_cluster.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

using test::CoreCluster;
using test::Floats;
using test::kMomentum;
using test::kSum;
using test::same_bytes;

KeyRequest push_pull_mean(const Optimizer& optimizer, DType type = DType::kFloat32) {
  KeyRequest request = test::push_pull(optimizer, type);
  request.mean = true;
  return request;
}

float rounded(float value, DType type) {
  round_to({&value, 1}, type, {&value, 1});
  return value;
}

TEST_CASE("the mean of 64 workers' float16 values is right for the largest and the smallest") {
  CoreCluster cluster({.workers = 64, .sizes = {33}, .shared = GENERATE(false, true)});
  for (const float value : {60000.0F, 1e-6F}) {
    for (int rank = 0; rank < 64; ++rank) {
      std::ranges::fill(cluster.memory(rank), value);
      cluster.start(rank, push_pull_mean(kSum, DType::kFloat16));
    }
    cluster.settle();
    CHECK(cluster.memory(63) == Floats(33, rounded(value, DType::kFloat16)));
    CHECK(std::abs(cluster.memory(0)[0] - value) <= std::max(value * 0x1p-11F, 0x1p-25F));
  }
}

TEST_CASE("master weights keep updates that are too small for the wire type") {
  const DType type = GENERATE(DType::kFloat16, DType::kBFloat16);
  CoreCluster cluster({.sizes = {3}});
  const auto add = [&](float amount) {
    std::ranges::fill(cluster.memory(0), -amount);
    cluster.start(0, push_pull_mean({.learning_rate = 1}, type));
    cluster.settle();
    return cluster.memory(0)[2];
  };
  add(1);
  CHECK(add(0x1p-13F) == 1);
  for (int step = 1; step < 63; ++step) add(0x1p-13F);
  CHECK(add(0x1p-13F) == 1 + 0x1p-7F);
}

TEST_CASE("results depend neither on threads nor on servers nor on shared memory") {
  const wire::Mode mode = GENERATE(wire::SYNC, wire::ASYNC);
  const Coding coding =
      GENERATE(Coding::kFloat32, Coding::kFloat16, Coding::kBFloat16, Coding::kTwoBit);
  KeyRequest request = push_pull_mean(
      kMomentum, coding == Coding::kTwoBit ? DType::kFloat32 : static_cast<DType>(coding));
  request.coding = coding;
  request.threshold = 0.5F;
  // Enough for each of two servers to wake its threads, even for one async worker's chunks.
  const std::vector<std::uint64_t> sizes = {17 * kChunkElements + 3, 7};
  const auto run = [&](int servers, int threads, bool shared) {
    CoreCluster cluster({3, servers, sizes, mode, threads, shared});
    cluster.step(0, request);
    const Floats reply = cluster.step(1, request);
    return std::pair(reply, cluster.pull(0));
  };
  const auto [reply, weights] = run(1, 1, false);
  CHECK(std::ranges::count(weights, 0.0F) < std::ssize(weights) / 2);
  const auto [shared_reply, shared_weights] = run(2, 4, true);
  CHECK(same_bytes(shared_weights, weights));
  // An async frame is read when it leaves, so it may be fresher than shared memory.
  if (mode == wire::SYNC) CHECK(same_bytes(shared_reply, reply));
}

TEST_CASE("2bit values already include their weight") {
  const bool mean = GENERATE(false, true);
  CoreCluster cluster({.workers = 2, .sizes = {17}});
  for (const int rank : {0, 1}) {
    std::ranges::fill(cluster.memory(rank), 1);
    const float weight = rank == 0 ? 3 : 5;
    cluster.start(rank, {.kind = wire::Request::PUSH_PULL,
                         .weight = weight,
                         .mean = mean,
                         .optimizer = kSum,
                         .coding = Coding::kTwoBit,
                         .threshold = 4});
  }
  cluster.settle();
  CHECK(cluster.memory(0) == Floats(17, mean ? 0.5F : 4));
}

TEST_CASE("a shard counts the bytes that travel each way") {
  const auto [coding, reply, received, sent] = GENERATE(table<Coding, DType, int, int>({
      {Coding::kFloat32, DType::kFloat32, 4004, 4004},
      {Coding::kBFloat16, DType::kBFloat16, 2004, 2004},
      {Coding::kTwoBit, DType::kFloat16, 252, 2004},
  }));
  CoreCluster cluster({.workers = 2, .sizes = {1001}});
  KeyRequest request = push_pull_mean(kMomentum, reply);
  request.coding = coding;
  request.threshold = 0.5F;
  cluster.step(0, request);
  CHECK(cluster.report().bytes_received() == 2ULL * received);
  CHECK(cluster.report().bytes_sent() == 2ULL * sent);
}

TEST_CASE("a value too large for float16 is named and never sent as infinity") {
  const bool shared = GENERATE(false, true);
  const auto push = [&](float value, const KeyRequest& request) {
    CoreCluster cluster({.sizes = {4}, .shared = shared});
    cluster.memory(0)[1] = value;
    cluster.start_whole_step(0, request);
    for (int round = 0; round < 2; ++round) cluster.settle();
    return cluster.fate(0).skipped;
  };
  CHECK_THROWS_WITH(push(1e5F, push_pull_mean(kMomentum, DType::kFloat16)),
                    Says("worker 0's gradient for key 'key0'") && Says("float16"));
  CHECK_THROWS_WITH(push(6e4F, push_pull_mean({.learning_rate = 2}, DType::kFloat16)),
                    Says("key 'key0'") && Says("float16"));
  CHECK(push(1e5F, push_pull_mean({.skips_overflow = true}, DType::kFloat16)));
}

TEST_CASE("a clipped step has the same bits for any servers and threads and transport") {
  const auto clipped = [](int servers, int threads, bool shared) {
    CoreCluster cluster({.workers = 2,
                         .servers = servers,
                         .sizes = {7, 21 * kChunkElements + 5, 900},
                         .threads = threads,
                         .shared = shared});
    for (const int rank : {0, 1}) {
      Floats& memory = cluster.memory(rank);
      std::ranges::copy(test::random_floats(memory.size(), rank), memory.begin());
      cluster.start_whole_step(rank, test::push_pull(kMomentum), {.max_norm = 1});
    }
    for (int round = 0; round < 2; ++round) cluster.settle();
    CHECK(cluster.fate(0).factor < 0.01);
    return std::pair(cluster.fate(1).norm, cluster.memory(0));
  };
  const auto simplest = clipped(1, 1, false);
  CHECK((clipped(3, 1, true) == simplest));
  CHECK((clipped(2, 4, false) == simplest));
}

TEST_CASE("workers that clip a step differently are named before any weight changes") {
  CoreCluster cluster({.workers = 2, .sizes = {4}});
  for (const int rank : {0, 1}) {
    cluster.memory(rank)[0] = 4;
    cluster.start_whole_step(rank, test::push_pull(kMomentum), {.max_norm = 2.0 + rank * 9});
  }
  cluster.settle();
  CHECK_THROWS_WITH(cluster.settle(), Says("clip or skip step 0") &&
                                          Says("worker 1 scales the step's gradients by 1."));
}

TEST_CASE("a sum that float16 cannot carry is an error unless the loss is scaled") {
  const bool shared = GENERATE(false, true);
  const auto sum = [&](float first, float second, bool scaled) {
    CoreCluster cluster({.workers = 2, .sizes = {1}, .shared = shared});
    cluster.memory(0)[0] = first;
    cluster.memory(1)[0] = second;
    const Optimizer optimizer{.rule = UpdateRule::kAssign, .skips_overflow = scaled};
    for (const int rank : {0, 1}) cluster.start(rank, test::push_pull(optimizer, DType::kFloat16));
    cluster.settle();
    return cluster.memory(1)[0];
  };
  CHECK_THROWS_WITH(sum(1, 1e5F, false), Says("worker 1's gradient") && Says("float16"));
  CHECK_THROWS_WITH(sum(6e4F, 6e4F, false), Says("key 'key0' holds 120000") && Says("float16"));
  CHECK(sum(1, INFINITY, false) == INFINITY);
  CHECK(sum(1, 1e5F, true) == INFINITY);
  CHECK(sum(6e4F, 6e4F, true) == INFINITY);
}

TEST_CASE("workers that disagree on the wire type are named") {
  CoreCluster cluster({.workers = 2, .sizes = {4}});
  cluster.start(0, push_pull_mean(kSum, DType::kBFloat16));
  cluster.start(1, push_pull_mean(kSum));
  CHECK_THROWS_WITH(cluster.settle(), Says("worker 0 sends bfloat16") && Says("1 sends float32"));
}

TEST_CASE("a server's account counts each worker's push") {
  CoreCluster cluster({.workers = 3, .sizes = {4}});
  cluster.step(0, push_pull_mean(kSum));
  wire::ServerAccount account;
  cluster.shards[0].account(account);
  CHECK(account.pushes() == 3);
}

TEST_CASE("staleness counts the updates between a worker's read and its push") {
  CoreCluster cluster(
      {.workers = 2, .sizes = {4}, .mode = wire::ASYNC, .shared = GENERATE(false, true)});
  wire::ServerAccount account;
  const auto push = [&](int rank) {
    const std::uint64_t before = account.staleness_sum();
    cluster.start(rank, push_pull_mean(kMomentum));
    cluster.settle();
    cluster.shards[0].account(account);
    return account.staleness_sum() - before;
  };
  cluster.pull(0);
  cluster.pull(1);
  for (int i = 0; i < 3; ++i) CHECK(push(0) == 0);
  CHECK(push(1) == 3);
  CHECK(push(0) == 1);
  cluster.pull(1);
  CHECK(push(1) == 0);
  const wire::ShardReport report = cluster.report();
  CHECK(report.pushes_measured() == 6);
  CHECK(report.staleness_sum() == 4);
  CHECK(report.most_staleness() == 3);
}

// Async workers minimise (x - 1)^2 / 2; the first is three times as slow. Returns the final error.
float descend(int workers, Optimizer optimizer, int updates) {
  CoreCluster cluster({.workers = workers, .sizes = {1}, .mode = wire::ASYNC});
  Random random(workers);
  std::vector<double> due(workers);
  for (int rank = 0; rank < workers; ++rank) cluster.pull(rank);
  for (int update = 0; update < updates; ++update) {
    const auto rank = static_cast<int>(std::ranges::min_element(due) - due.begin());
    due[rank] += random.uniform(0.8, 1.2) * (rank == 0 ? 3 : 1);
    float& value = cluster.memory(rank)[0];
    if (std::abs(value -= 1) > 1e3F) return INFINITY;
    cluster.start(rank, push_pull_mean(optimizer));
    cluster.settle();
  }
  return std::abs(cluster.pull(0)[0] - 1);
}

TEST_CASE("compensation converges at a rate at which stale momentum diverges") {
  const int workers = GENERATE(4, 8);
  Optimizer optimizer{.rule = GENERATE(UpdateRule::kSgd, UpdateRule::kNag),
                      .learning_rate = 0.5F / static_cast<float>(workers),
                      .momentum = 0.9F};
  CHECK(descend(workers, optimizer, 100 * workers) > 1);
  optimizer.compensates_staleness = true;
  CHECK(descend(workers, optimizer, 100 * workers) < 1e-3F);
}

TEST_CASE("compensation also steadies Adam") {
  Optimizer optimizer{.rule = UpdateRule::kAdam, .learning_rate = 0.1F};
  CHECK(descend(8, optimizer, 800) > 0.05F);
  optimizer.compensates_staleness = true;
  CHECK(descend(8, optimizer, 800) < 1e-3F);
}

TEST_CASE("compensation changes nothing in sync mode or for one worker or for statistics") {
  const auto [workers, mode, optimizer] = GENERATE(table<int, wire::Mode, Optimizer>({
      {3, wire::SYNC, kMomentum},
      {1, wire::ASYNC, kMomentum},
      {3, wire::ASYNC, {.rule = UpdateRule::kRunningAverage, .momentum = 0.9F}},
  }));
  const auto run = [&, workers = workers, mode = mode](Optimizer chosen, bool compensates) {
    chosen.compensates_staleness = compensates;
    CoreCluster cluster({.workers = workers, .sizes = {20}, .mode = mode});
    for (int step = 0; step < 3; ++step) cluster.step(step, push_pull_mean(chosen));
    return cluster.memory(0);
  };
  CHECK(same_bytes(run(optimizer, true), run(optimizer, false)));
}

TEST_CASE("spread momentum moves the weights as far in all and coasting extrapolates it") {
  const UpdateRule rule = GENERATE(UpdateRule::kSgd, UpdateRule::kNag);
  const Optimizer spread = spread_momentum({rule, 0.1F, 0.9F}, GENERATE(2, 7));
  float weight = 0;
  float momentum = 0;
  float gradient = 1;
  const UpdateArrays arrays{&weight, &gradient, &momentum, nullptr, 1};
  apply_update({spread}, arrays);
  float extrapolated = 0;
  extrapolate_weights({spread}, arrays, 5, {&extrapolated, 1});
  gradient = 0;
  for (int update = 0; update < 5; ++update) apply_update({spread}, arrays);
  CHECK(weight == Approx(extrapolated));
  for (int update = 0; update < 1000; ++update) apply_update({spread}, arrays);
  CHECK(weight == Approx(-0.1 / (1 - 0.9)).epsilon(1e-4));
}

TEST_CASE("only a gradient that is much later than the others is damped") {
  CHECK(damping(kMomentum, 5, 4) == 1);
  CHECK(damping(kMomentum, 11, 4) == 0.5F);
  CHECK(damping({.rule = UpdateRule::kRunningAverage}, 11, 4) == 1);
}

}  // namespace
}  // namespace paceline
