#pragma once

// Shards and clients on one thread, with every message delivered by hand.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "common/base/error.h"
#include "common/base/random.h"
#include "server/shard.h"
#include "tests/support/messages.h"
#include "tests/support/whole_steps.h"
#include "worker/kvstore/exchange/client.h"

namespace paceline::test {

using Floats = std::vector<float>;

inline constexpr Optimizer kSum{.rule = UpdateRule::kAssign};
inline constexpr Optimizer kMomentum{.learning_rate = 0.5F, .momentum = 0.9F};

inline KeyRequest push_pull(const Optimizer& optimizer, DType type = DType::kFloat32) {
  return {.kind = wire::Request::PUSH_PULL,
          .optimizer = optimizer,
          .coding = coding_of(type),
          .reply_type = type};
}

inline bool same_bytes(const Floats& a, const Floats& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

inline Floats random_floats(std::size_t count, std::uint64_t seed) {
  Random random(seed);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random.uniform(-1, 1));
  return values;
}

struct ClusterShape {
  int workers = 1;
  int servers = 1;
  std::vector<std::uint64_t> sizes;  // of the keys, which start at zero
  wire::Mode mode = wire::SYNC;
  int threads = 1;
  bool shared = false;  // whether servers reach the workers' memory
};

class CoreCluster {
 public:
  struct Worker {
    Client client;
    std::uint64_t since = 1;
    bool joining = false;
    std::shared_ptr<Floats> memory;  // all keys, one after another
    Floats residual;
    std::vector<wire::Reply> replies;
    std::unique_ptr<WholeSteps> steps;
  };

  explicit CoreCluster(ClusterShape shape) : shape_(std::move(shape)) {
    for (const std::uint64_t size : shape_.sizes) starts_.push_back(starts_.back() + size);
    for (int rank = 0; rank < shape_.servers; ++rank) {
      shards.emplace_back(welcome(rank, shape_.workers, shape_.servers, shape_.mode), ~0ULL,
                          shape_.threads);
    }
    for (int rank = 0; rank < shape_.workers; ++rank) connect(rank);
    deliver(0);
  }

  std::span<float> values(int rank, std::uint32_t key = 0) {
    return std::span(*workers.at(rank).memory).subspan(starts_[key], shape_.sizes[key]);
  }
  Floats& memory(int rank) { return *workers.at(rank).memory; }

  // Pushes from the worker's values of the key, and pulls into them.
  void start(int rank, const KeyRequest& request) {
    float* data = values(rank, request.key).data();
    const SharedAddress address{0, starts_[request.key] * sizeof(float)};
    Worker& worker = workers.at(rank);
    worker.client.start({request,
                         {.source = {data, address},
                          .target = {data, address},
                          .residual = &worker.residual[starts_[request.key]]}});
  }

  void start_all_keys(int rank, KeyRequest request) {
    for (request.key = 0; request.key < shape_.sizes.size(); ++request.key) start(rank, request);
  }

  // The same for all keys, as one whole step.
  void start_whole_step(int rank, KeyRequest request, const CommitOptions& options = {}) {
    WholeSteps& steps = *workers.at(rank).steps;
    for (request.key = 0; request.key < shape_.sizes.size(); ++request.key) {
      float* data = values(rank, request.key).data();
      const SharedAddress address{0, starts_[request.key] * sizeof(float)};
      steps.push(request, {.source = {data, address}, .target = {data, address}},
                 shape_.sizes[request.key]);
    }
    steps.commit(options);
  }
  const StepFate& fate(int rank) { return workers.at(rank).steps->fates.back(); }

  // Each returns whether there was a message.
  bool deliver_one(int rank, int server) {
    auto request = workers.at(rank).client.next_request(server);
    if (request) shards[server].receive(std::move(*request));
    return request.has_value();
  }
  bool answer_one(int rank, int server) {
    const auto reply = shards[server].next_reply(rank);
    if (!reply) return false;
    Worker& worker = workers.at(rank);
    for (const SliceId slice : worker.client.receive(server, *reply))
      worker.steps->on_finished(slice);
    for (const wire::Reply& part : reply->header.replies()) worker.replies.push_back(part);
    return true;
  }

  void deliver(int rank) {
    for (int server = 0; server < shape_.servers; ++server) {
      while (deliver_one(rank, server)) continue;
    }
  }

  void settle() {
    for (const auto& [rank, worker] : workers) deliver(rank);
    for (int server = 0; server < shape_.servers; ++server) {
      shards[server].work(~0ULL);
      for (const auto& [rank, worker] : workers) {
        while (answer_one(rank, server)) continue;
      }
    }
  }

  // Every worker pushes values drawn from `seed` to every key. Returns what the first got back.
  Floats step(std::uint64_t seed, const KeyRequest& request) {
    for (const auto& [rank, worker] : workers) {
      std::ranges::copy(random_floats(starts_.back(), derive_seed(seed, rank)),
                        worker.memory->begin());
      start_all_keys(rank, request);
    }
    settle();
    return *workers.begin()->second.memory;
  }

  Floats pull(int rank) {
    start_all_keys(rank, {});
    settle();
    return memory(rank);
  }

  Worker drop(int rank) {
    Worker dropped = std::move(workers.extract(rank).mapped());
    announce();
    return dropped;
  }

  // A joiner, which has yet to enter.
  void invite(int rank) {
    announce(rank);
    connect(rank).joining = true;
    deliver(rank);  // rank 0 declares the keys again, which servers must ignore
  }

  void admit(int rank) {
    workers.at(rank).joining = false;
    announce();
  }

  wire::ShardReport report(int server = 0) {
    wire::ToMember finish;
    finish.mutable_finish();
    return shards[server].on_order(finish).back().header.shard();
  }

  std::deque<Shard> shards;
  std::map<int, Worker> workers;

 private:
  Worker& connect(int rank) {
    wire::ToMember greeting = welcome(rank, shape_.workers, shape_.servers, shape_.mode);
    greeting.mutable_stamp()->set_generation(generation_);
    Worker& worker = workers
                         .emplace(rank, Worker{.client = Client(greeting),
                                               .since = generation_,
                                               .memory = std::make_shared<Floats>(starts_.back()),
                                               .residual = Floats(starts_.back())})
                         .first->second;
    worker.steps = std::make_unique<WholeSteps>(
        [&worker](const Transfer& transfer) { worker.client.start(transfer); });
    worker.client.declare(declaration(shape_.sizes, shape_.servers));
    for (int server = 0; shape_.shared && server < shape_.servers; ++server) {
      wire::Attachment attachment;
      attachment.set_job(1);
      attachment.set_worker(rank);
      attachment.set_generation(generation_);
      shards[server].attach(attachment, std::as_writable_bytes(std::span(*worker.memory)),
                            worker.memory);
      worker.client.set_reach(server, 1);
    }
    return worker;
  }

  void announce(int joiner = -1) {
    ++generation_;
    wire::Membership membership;
    const auto list = [&](int rank, std::uint64_t since, bool joining) {
      wire::Membership::Worker& added = *membership.add_workers();
      added.set_rank(rank);
      added.set_since(since);
      added.set_joining(joining);
    };
    for (const auto& [rank, worker] : workers) list(rank, worker.since, worker.joining);
    if (joiner >= 0) list(joiner, generation_, true);
    for (Shard& shard : shards) shard.set_membership(membership, generation_);
  }

  ClusterShape shape_;
  std::vector<std::uint64_t> starts_{0};
  std::uint64_t generation_ = 1;
};

}  // namespace paceline::test
