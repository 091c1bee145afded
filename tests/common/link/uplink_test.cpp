#include "common/link/uplink.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <vector>

#include "common/base/random.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

constexpr std::uint64_t kSimulatedMessage = 64 << 10;

// A link with one first-in first-out queue, and a sender that looks at it on the millisecond,
// when a window may have room.
class SimulatedPath {
 public:
  SimulatedPath(double bytes_per_second, Seconds round_trip, std::size_t peers)
      : rate_(bytes_per_second), round_trip_(round_trip), peers_(peers) {
    for (Peer& peer : peers_) peer.flow.round_trip = round_trip;
  }

  struct Burst {
    double share_of_link = 0;  // until the last byte has left
    Seconds longest_queue{};
    std::uint64_t widest_gap = 0;  // in messages, between the connections
  };

  // Sends each peer its part of `bytes`, after a pause.
  Burst send(double bytes) {
    const Time start = now_ = std::max(now_, free_at_) + Seconds(0.3);
    const auto each = static_cast<std::uint64_t>(bytes / kSimulatedMessage) / peers_.size();
    std::vector<std::uint64_t> left(peers_.size(), each);
    Burst burst;
    for (; std::ranges::max(left) > 0; now_ += Seconds(0.001)) {
      for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
        // ZeroMQ and the kernel take no more than this in a millisecond.
        auto most = static_cast<int>(2 * rate_ * 0.001 / kSimulatedMessage) + 1;
        while (left[peer] > 0 && most-- > 0 && offer(peers_[peer])) --left[peer];
      }
      burst.longest_queue = std::max(burst.longest_queue, free_at_ - now_);
      burst.widest_gap =
          std::max(burst.widest_gap, std::ranges::max(left) - std::ranges::min(left));
    }
    const auto sent = static_cast<double>(each * peers_.size() * kSimulatedMessage);
    burst.share_of_link = sent / rate_ / (free_at_ - start).count();
    return burst;
  }

  // The peer takes a message and never acknowledges it.
  void add_frozen_peer() {
    Uplink::Flow& flow = frozen_.emplace_back();
    while (uplink_.admits(flow, 0, now_, [&] { return flow.unacknowledged; })) {
      uplink_.add(flow, kSimulatedMessage, now_);
    }
  }

 private:
  struct Peer {
    Uplink::Flow flow;
    std::deque<Time> acknowledgements;
  };

  bool offer(Peer& peer) {
    const auto count = [&] {
      std::erase_if(peer.acknowledgements, [&](Time time) { return time <= now_; });
      return peer.acknowledgements.size() * kSimulatedMessage;
    };
    // The buffer on the way is full.
    if (free_at_ - now_ > std::max(Seconds(0.02), 2.0 * peers_.size() * message_time()) &&
        count() > 0) {
      return false;
    }
    if (peer.flow.full && now_ < peer.flow.room_from) return false;
    if (!uplink_.admits(peer.flow, 0, now_, count)) return false;
    uplink_.add(peer.flow, kSimulatedMessage, now_);
    free_at_ = std::max(free_at_, now_) + message_time();
    peer.acknowledgements.push_back(free_at_ + round_trip_);
    return true;
  }

  Seconds message_time() const { return Seconds(kSimulatedMessage / rate_); }

  double rate_;
  Seconds round_trip_;
  std::vector<Peer> peers_;
  std::vector<Uplink::Flow> frozen_;
  Uplink uplink_;
  Time now_{Seconds(100)};
  Time free_at_;
};

TEST_CASE("windows fill any link and keep its queue short and its connections in step") {
  Random random(GENERATE(range(0, 24)));
  const double rate = 12.5e6 * std::pow(100, random.uniform(0, 1));
  const Seconds round_trip(random.uniform(0, 1) < 0.5 ? 0.00005 : random.uniform(0, 0.008));
  const auto peers = static_cast<std::size_t>(random.uniform(1, 9));
  CAPTURE(rate, round_trip.count(), peers);
  SimulatedPath path(rate, round_trip, peers);
  path.send(2e7 + rate);
  const auto burst = path.send(rate);
  CHECK(burst.share_of_link > 0.95);
  const double a_message_each = static_cast<double>(peers * kSimulatedMessage) / rate;
  CHECK(burst.longest_queue.count() <
        (3 * Uplink::kQueue + 2 * round_trip).count() + 2 * a_message_each);
  CHECK(static_cast<double>(burst.widest_gap * kSimulatedMessage) <
        0.1 * rate + 2 * kSimulatedMessage);
}

TEST_CASE("short bursts come to fill a fast link") {
  SimulatedPath path(1.25e9, Seconds(0.0001), 2);
  for (int step = 0; step < 40; ++step) path.send(4e6);
  CHECK(path.send(4e6).share_of_link > 0.9);
}

// It has sent at so many bytes a second for a while.
Uplink uplink_that_saw(double rate) {
  Uplink uplink;
  Uplink::Flow flow;
  const Seconds gap(kSimulatedMessage / rate);
  for (int message = 0; message * gap < Seconds(2); ++message) {
    uplink.add(flow, kSimulatedMessage, Time(Seconds(100)) + message * gap);
  }
  return uplink;
}

int count_admitted(Uplink& uplink) {
  Uplink::Flow flow{.round_trip = Seconds(0.004)};
  const Time now(Seconds(200));
  int messages = 0;
  for (; uplink.admits(flow, 0, now, [&] { return flow.unacknowledged; }); ++messages) {
    uplink.add(flow, kSimulatedMessage, now);
  }
  return messages;
}

TEST_CASE("members that saw different parts of like links come to equal windows") {
  Random random(GENERATE(range(0, 10)));
  Uplink worker = uplink_that_saw(random.uniform(65e6, 100e6));
  Uplink server = uplink_that_saw(125e6);
  const std::uint64_t before = server.link_rate();
  server.hear_of(worker.link_rate());
  worker.hear_of(server.link_rate());
  CHECK(server.link_rate() == before);
  CHECK(count_admitted(worker) == count_admitted(server));
}

TEST_CASE("a peer on a much faster link no more than doubles the windows") {
  Uplink worker = uplink_that_saw(12.5e6);
  const std::uint64_t before = worker.link_rate();
  worker.hear_of(1'250'000'000);
  CHECK(worker.link_rate() == 2 * before);
}

TEST_CASE("frozen peers take nothing from the windows of the others") {
  SimulatedPath path(125e6, Seconds(0.004), 1);
  path.send(1e8);
  for (int peer = 0; peer < 7; ++peer) path.add_frozen_peer();
  CHECK(path.send(1e8).share_of_link > 0.95);
}

}  // namespace
}  // namespace paceline
