#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "tests/server/core_cluster.h"
#include "worker/kvstore/exchange/collective_client.h"

namespace paceline::test {

// The real cores, with every message delivered by hand.
struct CollectiveCluster : CoreCluster {
  explicit CollectiveCluster(int count, int servers = 1)
      : CoreCluster({.workers = count, .servers = servers, .sizes = {4}}), finished(count) {
    for (int rank = 0; rank < count; ++rank) clients.emplace_back(servers);
  }

  template <typename Number>
  void all_reduce(int rank, std::vector<Number>& numbers,
                  wire::Collective::Kind kind = wire::Collective::SUM, bool partial = false) {
    wire::Collective call;
    call.set_name("c");
    call.set_kind(kind);
    call.set_floats(std::is_floating_point_v<Number>);
    call.set_partial(partial);
    clients[rank].start(call, std::as_writable_bytes(std::span(numbers)));
  }

  void broadcast(int rank, std::vector<std::byte>& bytes, int root = 0,
                 const std::string& name = "c") {
    wire::Collective call;
    call.set_name(name);
    call.set_root(root);
    call.set_from_root(rank == root);
    clients[rank].start(call, bytes);
  }

  // Each returns whether there was a message.
  bool send(int rank, int server) {
    auto request = clients[rank].next_request(server);
    if (!request) return false;
    workers.at(rank).client.stamp(server, request->header);
    for (const Payload& frame : request->payloads) sent[server] += frame.values.size_bytes();
    shards[server].receive(std::move(*request));
    return true;
  }
  bool hear(int rank, int server) {
    const auto answer = shards[server].next_reply(rank);
    if (!answer) return false;
    workers.at(rank).client.receive(server, *answer);
    if (const auto call = clients[rank].receive(server, *answer)) finished[rank].push_back(*call);
    return true;
  }

  // Until nothing moves. The worker `deaf` takes no answers.
  void run(int deaf = -1) {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int server = 0; server < std::ssize(shards); ++server) {
        for (const auto& [rank, worker] : workers) {
          while (send(rank, server) || (rank != deaf && hear(rank, server))) moved = true;
        }
      }
    }
  }

  void note_left(int rank) {
    wire::ToMember order;
    order.mutable_worker_left()->set_rank(rank);
    for (Shard& shard : shards) shard.on_order(order);
  }

  std::uint64_t all_sent() const {
    std::uint64_t bytes = 0;
    for (const auto& [server, share] : sent) bytes += share;
    return bytes;
  }

  std::deque<CollectiveClient> clients;
  std::vector<std::vector<CollectiveClient::Finished>> finished;
  std::map<int, std::uint64_t> sent;  // bytes, by server
};

}  // namespace paceline::test
