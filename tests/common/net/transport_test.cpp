#include <sys/mman.h>
#include <sys/syscall.h>

#include <atomic>
#include <future>
#include <map>
#include <memory>
#include <numeric>
#include <thread>
#include <zmq.hpp>

#include "common/base/mapping.h"
#include "common/base/random.h"
#include "common/link/send_window.h"
#include "common/net/channel.h"
#include "common/net/envelope.h"
#include "common/net/handshake.h"
#include "common/net/memory_port.h"
#include "tests/common/net/channel_ends.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

using test::ChannelEnd;
using test::Listener;

// A dialler then sends without being pumped.
const Protection kInClear{.encrypted = false};

TEST_CASE("frames of any size arrive aligned and unchanged") {
  Listener listener;
  ChannelEnd dialler;
  dialler.channel.dial(listener.endpoint, "peer");
  std::vector<Payload> payloads;
  for (const int count : {1, 9, 1000, 16384}) {
    payloads.push_back(copy_payload(std::vector<float>(count, static_cast<float>(count))));
  }
  REQUIRE(dialler.channel.send("peer", "odd", payloads));
  REQUIRE(listener.pump_until([&] { return !listener.deliveries.empty(); }, {&dialler}));
  const Delivery& delivery = listener.deliveries.front();
  CHECK(delivery.header == "odd");
  REQUIRE(delivery.payloads.size() == payloads.size());
  for (std::size_t i = 0; i < payloads.size(); ++i) {
    CHECK(reinterpret_cast<std::uintptr_t>(delivery.payloads[i].values.data()) % 4 == 0);
    CHECK(std::ranges::equal(delivery.payloads[i].values, payloads[i].values));
  }
  CHECK_FALSE(listener.channel.send("nobody", "hello"));
}

TEST_CASE("payloads that adjoin in memory arrive as they were sent") {
  Random random(GENERATE(1, 2, 3));
  std::vector<float> memory(64 * kChunkElements);
  std::iota(memory.begin(), memory.end(), 0.0F);
  std::vector<Payload> payloads;
  for (std::span<const float> rest = memory; rest.size() > kChunkElements;) {
    const std::size_t count = random.below(8) > 0 ? kChunkElements : random.below(3) * 4099;
    payloads.push_back({rest.first(count), nullptr});
    rest = rest.subspan(count + (random.below(12) == 0 ? 1 : 0));
  }
  Listener listener;
  ChannelEnd dialler;
  dialler.channel.dial(listener.endpoint, "peer");
  REQUIRE(dialler.channel.send("peer", "runs", payloads));
  REQUIRE(listener.pump_until([&] { return !listener.deliveries.empty(); }, {&dialler}));
  CHECK(std::ranges::equal(listener.deliveries.front().payloads, payloads,
                           [](const Payload& got, const Payload& sent) {
                             return std::ranges::equal(got.values, sent.values);
                           }));
}

TEST_CASE("messages grow on a fast link and shrink again when it slows") {
  LinkRate rate;
  Time now;
  const auto carry = [&](double bytes_per_second, int messages) {
    for (int message = 0; message < messages; ++message) {
      const std::uint64_t bytes = rate.message_elements(2, now) * sizeof(float);
      rate.add(bytes, now);
      now += Seconds(static_cast<double>(bytes) / bytes_per_second);
    }
    return std::pair(rate.message_elements(2, now), rate.messages(now));
  };
  // Empty buffers take the first few at once.
  CHECK(carry(1e10, 6) == std::pair(kMessageElements, 1));
  CHECK(carry(1e9, 500) == std::pair(LinkRate::kLargestMessageElements, 2));
  CHECK(carry(12.5e6, 100) == std::pair(kMessageElements, 1));
}

TEST_CASE("a header of any length arrives whole before its frames") {
  const std::size_t whole = GENERATE(0, 65535, 65536, 65537, 131072, 1'000'000);
  // So that the edges of the pieces are met.
  const std::size_t size = whole - std::min(whole, enclose({}, "").size());
  Listener listener(Protection::of_scheduler("secret"));
  ChannelEnd dialler;
  dialler.channel.dial(listener.endpoint, "peer", listener.protection);
  std::string header(size, '\0');
  for (std::size_t i = 0; i < size; ++i) header[i] = static_cast<char>(i % 251);
  dialler.channel.send("peer", header);
  dialler.channel.send("peer", header, {copy_payload(std::vector<float>(16384))});
  REQUIRE(listener.pump_until([&] { return listener.deliveries.size() == 2; }, {&dialler}));
  for (std::size_t i = 0; i < 2; ++i) {
    CHECK((listener.deliveries[i].header == header));
    CHECK(listener.deliveries[i].payloads.size() == i);
  }
}

TEST_CASE("only the peer that left is reported lost though descriptors are used again") {
  Listener listener(kInClear);
  listener.channel.set_patience({});
  std::unique_ptr<Channel> dialler;
  for (std::size_t round = 0; round < 20; ++round) {
    dialler = nullptr;
    dialler = std::make_unique<Channel>();
    dialler->dial(listener.endpoint, "peer", kInClear);
    dialler->send("peer", "hello");
    // The old connection's end and the new one's first message are then read together.
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    REQUIRE(listener.pump_until(
        [&] { return listener.deliveries.size() > round && listener.lost.size() >= round; }));
    REQUIRE(listener.lost.size() == round);
    if (round > 0) CHECK(listener.lost.back() == listener.deliveries[round - 1].peer);
  }
}

TEST_CASE("a connection that sends too large a frame or no envelope is closed") {
  const auto [greedy, encrypted] =
      GENERATE(table<bool, bool>({{false, false}, {false, true}, {true, false}}));
  Listener listener({.encrypted = encrypted});
  zmq::context_t context;
  zmq::socket_t socket(context, zmq::socket_type::dealer);
  socket.set(zmq::sockopt::linger, 0);
  socket.set(zmq::sockopt::reconnect_ivl, -1);
  socket.connect("tcp://" + listener.endpoint.text());
  const std::string large = enclose({Envelope::Kind::kData, 1}, std::string(kMaxFrameBytes, 'x'));
  socket.send(zmq::buffer(greedy ? enclose({Envelope::Kind::kOpen, 1}, "") : "hello"),
              zmq::send_flags::none);
  if (greedy) socket.send(zmq::buffer(large), zmq::send_flags::none);
  listener.channel.set_patience({});
  CHECK(listener.pump_until([&] { return !listener.lost.empty(); }));
  CHECK(listener.deliveries.empty());
}

TEST_CASE("a proof holds only with the same secret and at the same place") {
  const bool encrypted = GENERATE(false, true);
  Listener listener({"secret", "here", encrypted});
  std::size_t refusals = 0;
  for (const Protection& proof :
       {Protection{"secret", "there", encrypted}, Protection{"other", "here", encrypted},
        Protection{"secret", "here", !encrypted}, Protection{}}) {
    ChannelEnd stranger;
    stranger.channel.dial(listener.endpoint, "peer", proof);
    stranger.channel.send("peer", "stranger");
    REQUIRE(listener.pump_until(
        [&] { return listener.lost.size() > refusals && !stranger.lost.empty(); }, {&stranger}));
    refusals = listener.lost.size();
  }
  ChannelEnd member;
  member.channel.dial(listener.endpoint, "peer", listener.protection);
  member.channel.send("peer", "member");
  REQUIRE(listener.pump_until([&] { return !listener.deliveries.empty(); }, {&member}));
  CHECK(listener.deliveries.front().header == "member");
}

TEST_CASE("an overheard ticket is of no use") {
  Listener listener({"secret", "here", false});
  zmq::context_t context;
  zmq::socket_t socket(context, zmq::socket_type::dealer);
  socket.set(zmq::sockopt::linger, 0);
  offer_proof(socket, listener.protection);
  socket.connect("tcp://" + listener.endpoint.text());
  socket.send(zmq::buffer(enclose({Envelope::Kind::kOpen, 1}, "")), zmq::send_flags::none);
  socket.send(zmq::buffer(enclose({Envelope::Kind::kData, 1}, "first")), zmq::send_flags::none);
  REQUIRE(listener.pump_until([&] { return listener.deliveries.size() == 1; }));
  // A second connection with the same options shows the same ticket.
  socket.connect("tcp://localhost:" + std::to_string(listener.endpoint.port));
  CHECK(listener.pump_until([&] { return !listener.lost.empty(); }));
}

TEST_CASE("memory is neither taken from nor given to another user") {
  if (::getuid() != 0) SKIP_TEST("only root can act as another user");
  MemoryPort port;
  const FileDescriptor file = make_shared_file(4096);
  const bool server_is_other = GENERATE(false, true);
  // The raw call changes one thread alone, which then ends.
  const auto as_user = [](bool other, const auto& action) {
    return std::async(std::launch::async, [other, action] {
      if (other) ::syscall(SYS_setresuid, 65534, 65534, 65534);
      action();
    });
  };
  std::atomic<bool> done = false;
  std::atomic<bool> taken = false;
  auto server = as_user(server_is_other, [&] {
    while (!done) port.serve([&](const std::string&, const FileDescriptor&) { taken = true; });
  });
  auto worker = as_user(!server_is_other,
                        [&] { offer_memory(port.name(), "mine", file, [] { return true; }); });
  CHECK_THROWS_WITH(worker.get(), Says("another user"));
  done = true;
  server.get();
  CHECK_FALSE(taken);
}

TEST_CASE("a window closes behind values and reopens when they are released") {
  SendWindow window(std::make_shared<Wakeup>());
  std::vector<Payload> bare;
  std::vector<Payload> first(2);
  window.charge(bare);
  CHECK(window.open());
  window.charge(first);
  CHECK_FALSE(window.open());
  first.clear();
  CHECK(window.open());
}

TEST_CASE("listening names the address and needs consent beyond loopback") {
  const FileDescriptor taken = listen_on({"localhost", 0});
  const Endpoint endpoint = bound_endpoint(taken);
  CHECK_THROWS_WITH(listen_on(endpoint), Says(endpoint.text()) && Says("already in use"));
  CHECK_THROWS_WITH(require_consent_to_listen({"0.0.0.0", 1}, false), Says("--no-auth"));
  CHECK_NOTHROW(require_consent_to_listen({"0.0.0.0", 1}, true));
  CHECK_NOTHROW(require_consent_to_listen({"127.0.0.2", 1}, false));
}

TEST_CASE("memory offered through a port is the same memory on both sides") {
  MemoryPort port;
  Mapping theirs;
  const auto offer = [&](const FileDescriptor& file) {
    auto answer =
        std::async([&] { return offer_memory(port.name(), "mine", file, [] { return true; }); });
    while (answer.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      port.serve([&](const std::string& header, const FileDescriptor& received) {
        CHECK(header == "mine");
        theirs = Mapping::shared(received);
      });
    }
    return answer.get();
  };
  const FileDescriptor file = make_shared_file(4096);
  const Mapping ours = Mapping::shared(file);
  REQUIRE(offer(file));
  ours.bytes()[100] = std::byte{7};
  CHECK(theirs.bytes()[100] == std::byte{7});

  const FileDescriptor shrinkable(::memfd_create("test", MFD_CLOEXEC));
  REQUIRE(::ftruncate(shrinkable.get(), 4096) == 0);
  CHECK_THROWS_WITH(offer(shrinkable), Says("not sealed"));
  CHECK_FALSE(offer_memory(port.name() + "-absent", "", file, [] { return true; }));
  CHECK_THROWS_WITH(offer_memory(port.name(), "", file, [] { return false; }),
                    Says("did not answer"));
}

}  // namespace
}  // namespace paceline
