#pragma once

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "scheduler/job/job.h"
#include "tests/support/messages.h"

namespace paceline {

// Two workers, "a" and "b", and a server, "s".
struct JobRig {
  int min_workers = 0;
  bool checkpoints = true;
  bool keeps_ranks_open = false;
  bool awaits_workers = false;
  Job job{config()};
  Time now;
  Effects effects;  // since they were last taken

  JobConfig config() const {
    JobConfig result{.workers = 2,
                     .servers = 1,
                     .timeout = Seconds(5),
                     .start_timeout = Seconds(10),
                     .awaits_workers = awaits_workers,
                     .keeps_ranks_open = keeps_ranks_open,
                     .min_workers = min_workers};
    result.checkpoints.set_enabled(checkpoints);
    return result;
  }

  void collect() {
    while (std::optional<Effects> more = job.next_effects()) {
      std::ranges::move(more->news, std::back_inserter(effects.news));
      std::ranges::move(more->notices, std::back_inserter(effects.notices));
      std::ranges::move(more->orders, std::back_inserter(effects.orders));
    }
  }

  std::vector<Order> take_orders() { return std::exchange(effects.orders, {}); }
  std::vector<JobNews> take_news() { return std::exchange(effects.news, {}); }

  void send(const std::string& peer, const Packet<wire::ToScheduler>& packet) {
    job.receive(peer, packet, now);
    collect();
  }

  void disconnect(const std::string& peer) {
    job.disconnected(peer);
    collect();
  }

  void start() {
    send("a", test::join(wire::WORKER, 0));
    send("b", test::join(wire::WORKER, 1));
    send("s", test::join(wire::SERVER, 0));
    take_orders();
  }

  void pass(int seconds, const std::vector<std::string>& alive) {
    Packet<wire::ToScheduler> heartbeat;
    heartbeat.header.mutable_heartbeat();
    for (int i = 0; i < 2 * seconds; ++i) {
      now += Seconds(0.5);
      for (const std::string& peer : alive) send(peer, heartbeat);
      job.tick(now);
      collect();
    }
  }

  // The last order for `peer` since this was last asked, apart from heartbeats.
  wire::ToMember last_order(const std::string& peer) {
    wire::ToMember last;
    for (const Order& order : take_orders()) {
      if (order.peer == peer && !order.message.has_heartbeat()) last = order.message;
    }
    return last;
  }

  void acknowledge() {
    Packet<wire::ToScheduler> packet;
    packet.header.mutable_membership_ack()->set_generation(job.generation());
    send("s", packet);
  }

  void arrive(const std::string& peer, std::uint64_t step) {
    Packet<wire::ToScheduler> packet;
    packet.header.mutable_arrival()->set_step(step);
    send(peer, packet);
  }

  void signal(const std::string& peer, int number) {
    Packet<wire::ToScheduler> packet;
    packet.header.mutable_stop_request()->set_signal(number);
    send(peer, packet);
  }

  // Until the workers have their first terms.
  void start_stepping() {
    start();
    for (const char* peer : {"a", "b"}) arrive(peer, 0);
    take_orders();
    take_news();
  }

  void report_step(const std::string& peer) {
    Packet<wire::ToScheduler> packet;
    packet.header.mutable_step();
    send(peer, packet);
  }

  // With a server, the failure is that of the link to it.
  void fail(const std::string& peer, std::optional<int> server = {}, bool silent = false) {
    Packet<wire::ToScheduler> packet;
    wire::Failure& failure = *packet.header.mutable_failure();
    failure.set_cause("it broke.\n  Mend it.");
    if (server) failure.set_server(*server);
    failure.set_silent(silent);
    send(peer, packet);
  }

  // Until only the server's acknowledgement keeps "c" from being a member.
  void bring_in_joiner() {
    send("c", test::join(wire::WORKER, -1));
    acknowledge();
    for (const char* peer : {"c", "a", "b"}) arrive(peer, 0);
  }

  std::string refusal(const Packet<wire::ToScheduler>& join) {
    take_orders();
    send("stranger", join);
    return take_orders().at(0).message.stop().error();
  }
};

inline Packet<wire::ToScheduler> init_barrier(const std::vector<std::uint64_t>& sizes) {
  Packet<wire::ToScheduler> packet;
  *packet.header.mutable_barrier()->mutable_declaration() = test::declaration(sizes, 1);
  return packet;
}

}  // namespace paceline
