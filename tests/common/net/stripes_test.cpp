#include <sched.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <optional>
#include <set>
#include <thread>

#include "common/base/random.h"
#include "common/net/framing.h"
#include "common/net/striped_channel.h"
#include "common/protocol/chunk_layout.h"
#include "tests/support/catch.h"
#include "tests/support/meddler.h"

namespace paceline::test {
namespace {

constexpr int kTestStripes = 4;

struct StripedEnd {
  StripedEnd() : channel(kTestStripes) {}
  StripedEnd(FileDescriptor listener, const Protection& protection, std::size_t expected_peers = 0)
      : channel(std::move(listener), protection, expected_peers, kTestStripes) {}

  void pump() {
    peers.wait(Seconds(0.001), {});
    while (auto delivery = peers.receive()) deliveries.push_back(std::move(*delivery));
    for (const StripeEvent& event : peers.take_events()) {
      if (event.kind != LinkEvent::Kind::kUp) lost.push_back(event.peer);
      if (event.resumed) resumed.insert(event.stripe);
    }
  }

  Channel channel;
  StripedChannel peers{channel};
  std::vector<Delivery> deliveries;
  std::vector<PeerId> lost;
  std::set<int> resumed;
};

// All stripes are up. They pass through a proxy, so that payloads are sealed.
struct StripedPair {
  explicit StripedPair(bool encrypted, Meddle meddle = {}) {
    const Protection protection{"secret", "here", encrypted};
    FileDescriptor socket = listen_on({"127.0.0.1", 0});
    proxy.emplace(bound_endpoint(socket), std::move(meddle));
    listener.emplace(std::move(socket), protection);
    dialler->peers.dial(proxy->endpoint(), "peer", protection, {0, kTestStripes});
    dialler->peers.send("peer", "hello");
    pump_until([&] { return !listener->deliveries.empty(); });
    caller = std::exchange(listener->deliveries, {}).front().peer;
    pump_until([&] { return listener->peers.stripes(caller) == kTestStripes; });
  }

  template <typename Condition>
  void pump_until(Condition done) {
    for (const Time end = Clock::now() + Seconds(60); !done();) {
      if (Clock::now() > end) FAIL("it never happened");
      if (dialler) dialler->pump();
      if (listener) listener->pump();
    }
  }

  // Has messages echoed over random stripes until `enough`. As with a gradient, the answer frees
  // the memory for the next use. `on_request` runs for each that arrives.
  void echo(const std::function<bool()>& enough, const std::function<void()>& on_request) {
    constexpr std::size_t kUnderWay = 6;
    constexpr std::size_t kChunks = 5;
    std::vector<std::vector<float>> memory(kUnderWay);
    const auto is_whole = [](const Delivery& delivery, std::size_t number) {
      const std::vector<float> expected(kChunkElements, static_cast<float>(number));
      return delivery.header == std::to_string(number) && delivery.payloads.size() == kChunks &&
             std::ranges::all_of(delivery.payloads, [&](const Payload& payload) {
               return std::memcmp(payload.values.data(), expected.data(), 4 * kChunkElements) == 0;
             });
    };
    const auto any_stripe = [&] { return static_cast<int>(random.below(kTestStripes)); };
    std::size_t sent = 0;
    std::size_t served = 0;
    std::size_t answered = 0;
    pump_until([&] {
      for (const Delivery& request : std::exchange(listener->deliveries, {})) {
        REQUIRE(is_whole(request, served++));
        listener->peers.queue(caller, any_stripe(), request.header, request.payloads);
        on_request();
      }
      listener->peers.flush();
      for (const Delivery& answer : std::exchange(dialler->deliveries, {})) {
        REQUIRE(is_whole(answer, answered++));
      }
      for (; sent < answered + kUnderWay && !enough(); ++sent) {
        std::vector<float>& values = memory[sent % kUnderWay];
        values.assign(kChunkElements, static_cast<float>(sent));
        dialler->peers.queue("peer", any_stripe(), std::to_string(sent),
                             std::vector<Payload>(kChunks, {values, nullptr}));
      }
      dialler->peers.flush();
      return answered == sent;
    });
    CHECK(sent > 0);
    CHECK((dialler->lost.empty() && listener->lost.empty()));
  }

  std::optional<Meddler> proxy;
  std::optional<StripedEnd> listener;
  std::optional<StripedEnd> dialler{std::in_place};
  PeerId caller;
  Random random{7};
};

TEST_CASE("messages that overtake each other on any paths come out in order") {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    Random random(seed);
    MessageOrder sender;
    MessageOrder receiver;
    std::vector<std::deque<std::string>> paths(1 + random.below(kMostStripes));
    constexpr int kMessages = 60;
    int sent = 0;
    int taken = 0;
    bool right = true;
    while (taken < kMessages && right) {
      std::deque<std::string>& path = paths[random.below(paths.size())];
      if (sent < kMessages && random.below(2) == 0) {
        sender.number(path.emplace_back(sent++, 'x'));
      } else if (!path.empty()) {
        right = receiver.receive({path.front(), {}}) && !receiver.receive({path.front(), {}});
        while (auto next = receiver.next()) right &= next->header == std::string(taken++, 'x');
        right &= !receiver.receive({path.front(), {}});
        path.pop_front();
      }
    }
    REQUIRE(right);
  }
  CHECK_FALSE(MessageOrder().receive({"short", {}}));
}

TEST_CASE("a reset of any one stripe loses nothing") {
  StripedPair ends(GENERATE(false, true));
  const bool by_listener = GENERATE(false, true);
  StripedEnd& end = by_listener ? *ends.listener : *ends.dialler;
  int next = 0;
  ends.echo([&] { return end.resumed.size() == kTestStripes; },
            [&] {
              if (next == kTestStripes || std::ssize(end.resumed) < next) return;
              const int socket = end.peers.descriptor(by_listener ? ends.caller : "peer", next);
              const sockaddr nowhere{AF_UNSPEC, {}};
              if (socket >= 0 && ::connect(socket, &nowhere, sizeof(nowhere)) == 0) ++next;
            });
}

TEST_CASE("a reset of all the stripes of many peers at once loses none") {
  constexpr std::size_t kPeers = 10;
  static_assert(kPeers * kMostStripes > kPeers + kMostStrangers);
  FileDescriptor socket = listen_on({"127.0.0.1", 0});
  const Endpoint endpoint = bound_endpoint(socket);
  StripedEnd listener(std::move(socket), Protection(), kPeers);
  listener.channel.set_patience(Seconds(600));
  StripedEnd dialler;
  const auto pump_until = [&](bool dialler_too, const auto& done) {
    for (const Time end = Clock::now() + Seconds(60); !done();) {
      // A connection that breaks in its handshake is reported too, but by its address.
      REQUIRE(std::ranges::count(listener.lost, endpoint.host) == std::ssize(listener.lost));
      REQUIRE(Clock::now() < end);
      if (dialler_too) dialler.pump();
      listener.pump();
    }
  };
  const auto open_sockets = [&] {
    std::vector<int> sockets;
    for (const Delivery& hello : listener.deliveries) {
      for (int stripe = 0; stripe < listener.peers.stripes(hello.peer); ++stripe) {
        const int descriptor = listener.peers.descriptor(hello.peer, stripe);
        if (descriptor >= 0) sockets.push_back(descriptor);
      }
    }
    return sockets;
  };
  for (std::size_t peer = 0; peer < kPeers; ++peer) {
    dialler.peers.dial(endpoint, std::to_string(peer), Protection(), {0, kMostStripes});
    dialler.peers.send(std::to_string(peer), "hello");
  }
  const auto all_are_up = [&] { return open_sockets().size() == kPeers * kMostStripes; };
  pump_until(true, all_are_up);
  for (const int descriptor : open_sockets()) ::shutdown(descriptor, SHUT_RDWR);
  pump_until(false, [&] { return open_sockets().empty(); });
  pump_until(true, all_are_up);
  CHECK(dialler.lost.empty());
}

TEST_CASE("a changed frame among those that are opened together is sent again") {
  std::atomic<int> changed = 0;
  StripedPair ends(true, [&, seen = 0](MeddledStream& /*stream*/, std::string frame) mutable {
    if (frame.size() > kChunkElements && ++seen % 9 == 0 && changed < 4) {
      ++frame[frame.size() / 2];
      ++changed;
    }
    return frame;
  });
  ends.echo([&] { return changed == 4; }, [] {});
  CHECK_FALSE(ends.dialler->resumed.empty());
}

// While it lives, ZeroMQ's first I/O thread shares a core with a busy one, and hardly gets a turn.
std::jthread starve_first_io_thread() {
  cpu_set_t core{};
  CPU_SET(::sched_getcpu(), &core);
  const sched_param none{};
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (!name.starts_with("ZMQbg/IO/")) continue;
    const int id = std::stoi(task.path().filename());
    ::sched_setaffinity(id, sizeof(core), &core);
    if (name.ends_with("/0")) ::sched_setscheduler(id, SCHED_IDLE, &none);
  }
  return std::jthread([core](const std::stop_token& stop) {
    ::sched_setaffinity(0, sizeof(core), &core);
    while (!stop.stop_requested()) continue;
  });
}

// The thread that accepts a connection hands it to another before it reports it.
TEST_CASE("a peer is answered although its greeting overtakes the news of its connection") {
  const Protection protection{"secret", "here", GENERATE(range(0, 12)) % 2 == 1};
  FileDescriptor socket = listen_on({"127.0.0.1", 0});
  const Endpoint endpoint = bound_endpoint(socket);
  StripedEnd listener(std::move(socket), protection);
  listener.channel.set_patience(Seconds(60));
  std::jthread rival = starve_first_io_thread();
  StripedEnd dialler;
  dialler.peers.dial(endpoint, "peer", protection, {});
  dialler.peers.send("peer", "hello");
  const Time began = Clock::now();
  while (dialler.deliveries.empty() && Clock::now() < began + Seconds(30)) {
    if (Clock::now() > began + Seconds(2)) rival.request_stop();
    dialler.pump();
    listener.pump();
    for (const Delivery& hello : std::exchange(listener.deliveries, {})) {
      listener.peers.send(hello.peer, "welcome");
    }
  }
  CHECK(dialler.deliveries.size() == 1);
  CHECK(dialler.resumed.empty());
}

TEST_CASE("a peer with several stripes is lost once") {
  StripedPair ends(true);
  SECTION("when the listener hangs up") {
    ends.listener->peers.hang_up(ends.caller);
    ends.pump_until([&] { return !ends.dialler->lost.empty(); });
    for (int turn = 0; turn < 20; ++turn) ends.dialler->pump(), ends.listener->pump();
    CHECK(ends.dialler->lost == std::vector<PeerId>{"peer"});
    // A stripe that is given up while it dials again may count as a stranger.
    CHECK(std::ranges::count(ends.listener->lost, ends.caller) == 0);
  }
  SECTION("when the dialler ends") {
    ends.dialler.reset();
    ends.pump_until([&] { return !ends.listener->lost.empty(); });
    for (int turn = 0; turn < 20; ++turn) ends.listener->pump();
    CHECK(ends.listener->lost == std::vector<PeerId>{ends.caller});
  }
}

TEST_CASE("payloads of any sizes share few frames and keep their bounds") {
  const bool sealed = GENERATE(false, true);
  const ConnectionKeys keys{GENERATE(Cipher::kAesGcm, Cipher::kAesOcb), false, {1}, {1}};
  Framing sender = sealed ? Framing(keys) : Framing();
  Framing receiver = sealed ? Framing(keys) : Framing();
  std::vector<float> memory(64 * kChunkElements);
  std::iota(memory.begin(), memory.end(), 0.0F);
  Random random(1);
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<Payload> payloads;
    std::size_t at = 0;
    for (std::size_t count = 1 + random.below(60); count > 0; --count) {
      const std::size_t size = std::array<std::size_t, 4>{
          0, random.below(99), kChunkElements, trial % 2 * kChunkElements}[random.below(4)];
      payloads.push_back({std::span(memory).subspan(at, size), nullptr});
      at += size + (random.below(4) == 0 ? 1 : 0);
    }
    OutgoingMessage message = sender.pack({.connection = 1}, "header", payloads);
    message.seal_all();
    CHECK(message.size() <= 3 + at / (sealed ? 7 * kChunkElements : kChunkElements));
    std::vector<zmq::message_t> frames;
    for (std::size_t frame = 0; frame < message.size(); ++frame) {
      const std::string bytes = message.release(frame).to_string();
      CHECK(bytes.size() <= kMaxFrameBytes);
      frames.emplace_back(bytes.data(), bytes.size());
    }
    IncomingMessage incoming("", std::move(frames));
    const Unpacked got = receiver.read(incoming).value();
    CHECK(got.header == "header");
    CHECK(std::ranges::equal(got.payloads, payloads, [](const Payload& a, const Payload& b) {
      return std::ranges::equal(a.values, b.values);
    }));
  }
}

}  // namespace
}  // namespace paceline::test
