#include <algorithm>
#include <atomic>
#include <mutex>
#include <numeric>
#include <zmq.hpp>

#include "common/net/handshake.h"
#include "tests/common/net/channel_ends.h"
#include "tests/support/catch.h"
#include "tests/support/meddler.h"

namespace paceline::test {
namespace {

// Two channels with a proxy between them. The listener sends each message back.
struct MeddledEnds {
  explicit MeddledEnds(Meddle meddle, const Protection& protection = {"secret", "here"})
      : listener(protection), meddler(listener.endpoint, std::move(meddle)) {
    listener.channel.set_patience(Seconds(1e6));
    dialler.channel.dial(meddler.endpoint(), "peer", protection);
  }

  // Keeps `under_way` messages going for as long as `more` holds, and checks each at both ends.
  template <typename Condition>
  bool echo_while(Condition more, std::size_t under_way = 1) {
    const auto check = [](const Delivery& delivery, std::size_t number) {
      REQUIRE(delivery.header == std::to_string(number));
      REQUIRE(delivery.payloads.size() == 2);
      for (const Payload& payload : delivery.payloads)
        REQUIRE(std::ranges::count(payload.values, value_of(number)) == kValues);
    };
    const auto exchange = [&] {
      for (const Delivery& request : std::exchange(listener.deliveries, {})) {
        check(request, served++);
        listener.channel.send(request.peer, request.header, request.payloads);
      }
      for (const Delivery& answer : std::exchange(dialler.deliveries, {}))
        check(answer, answered++);
      for (; sent < answered + under_way && more(); ++sent) {
        const Payload payload = copy_payload(std::vector(kValues, value_of(sent)));
        dialler.channel.send("peer", std::to_string(sent), {payload, payload});
      }
      return answered == sent;
    };
    return dialler.pump_until(exchange, {&listener}) && dialler.lost.empty();
  }

  bool echo(std::size_t count) {
    return echo_while([&, end = sent + count] { return sent < end; });
  }

  static constexpr std::ptrdiff_t kValues = 1000;
  static float value_of(std::size_t number) { return 0.1F + static_cast<float>(number); }

  Listener listener;
  Meddler meddler;
  ChannelEnd dialler;
  std::size_t sent = 0;
  std::size_t served = 0;
  std::size_t answered = 0;
};

// Changes one frame of the first connection.
Meddle meddle_once(bool inward, int number, const std::function<void(std::string&)>& change,
                   std::atomic<bool>& done) {
  return [=, &done](const MeddledStream& stream, std::string frame) {
    if (stream.inward == inward && stream.frames == number && !done.exchange(true)) change(frame);
    return frame;
  };
}

TEST_CASE("what passes a proxy is hidden though both ends see loopback") {
  const Protection protection =
      GENERATE(Protection{"secret", "here"}, Protection{}, Protection{"secret", "here", false});
  std::string seen;
  {
    MeddledEnds ends(
        [&](const MeddledStream&, std::string frame) {
          seen += frame;
          return frame;
        },
        protection);
    REQUIRE(ends.echo(2));
  }
  const std::vector<float> values(4, MeddledEnds::value_of(1));
  const std::string_view run(reinterpret_cast<const char*>(values.data()), 16);
  CHECK((seen.find(run) == std::string::npos) == protection.encrypted);
  CHECK(seen.find("secret") == std::string::npos);
}

TEST_CASE("the two ends of a local connection have one name for it and another has another") {
  const FileDescriptor listener = listen_on({"127.0.0.1", 0});
  const FileDescriptor dialled = connect_to(bound_endpoint(listener));
  const FileDescriptor accepted(::accept(listener.get(), nullptr, nullptr));
  const std::string name = name_of_local_connection(dialled.get());
  CHECK(name != "");
  CHECK(name_of_local_connection(accepted.get()) == name);
  CHECK(name_of_local_connection(connect_to(bound_endpoint(listener)).get()) != name);
  CHECK(name_of_local_connection(listener.get()) == "");
}

TEST_CASE("a frame that is changed or lost or repeated or late costs a connection and no more") {
  const Harm harm = GENERATE(Harm::kFlip, Harm::kCut, Harm::kDrop, Harm::kReplay, Harm::kSwap);
  CAPTURE(static_cast<int>(harm));
  constexpr int kHarms = 6;
  std::atomic<int> done = 0;
  MeddledEnds ends(harm_at_random({harm}, 20, kHarms, done));
  // Some go on after the last harm, which they bring to light.
  int more = 16;
  const bool finished = ends.echo_while([&] { return done < kHarms || more-- > 0; }, 8);
  CAPTURE(done.load(), ends.dialler.resumed, ends.dialler.lost.size());
  REQUIRE(finished);
  // The first connection may break before the dialler has heard on it.
  CHECK(ends.dialler.resumed >= kHarms - 1);
}

TEST_CASE("a length that ZeroMQ itself refuses costs a connection and no more") {
  const bool inward = GENERATE(false, true);
  constexpr int kHarms = 20;
  std::atomic<int> done = 0;
  MeddledEnds ends([&](const MeddledStream& stream, std::string frame) {
    if (stream.inward != inward || stream.frames != 7 || done == kHarms) return frame;
    ++done;
    return frame.replace(0, 2, "\2\x7f");
  });
  CHECK(ends.echo_while([&] { return done < kHarms; }));
}

TEST_CASE("a changed byte in any frame of a handshake costs one attempt") {
  const bool inward = GENERATE(false, true);
  const int number = GENERATE(0, 1, 2, 3, 4);
  CAPTURE(inward, number);
  std::atomic<bool> done = false;
  // The first byte of a command's name, or of a message.
  MeddledEnds ends(meddle_once(
      inward, number, [](std::string& frame) { frame[3] ^= 1; }, done));
  CHECK(ends.echo(3));
  CHECK(done);
}

TEST_CASE("a peer that waits for the rest of a frame is not left waiting", "[slow]") {
  // Of the answer to an offer, and then of the last frame that is sent either way.
  const auto [inward, number] = GENERATE(table<bool, int>({{false, 2}, {true, 6}, {false, 6}}));
  CAPTURE(inward, number);
  std::atomic<bool> done = false;
  MeddledEnds ends(meddle_once(
      inward, number, [](std::string& frame) { frame.resize(frame.size() / 2); }, done));
  CHECK(ends.echo(2));
  CHECK(done);
}

TEST_CASE("a whole connection that is played again delivers nothing") {
  // Also to a new listener, which has yet to see its ticket.
  const bool anew = GENERATE(false, true);
  const Protection protection{GENERATE("secret", ""), "here"};
  std::mutex mutex;
  std::vector<std::string> recording;
  MeddledEnds ends(
      [&](const MeddledStream& stream, std::string frame) {
        const std::lock_guard lock(mutex);
        if (stream.inward) recording.push_back(frame);
        return frame;
      },
      protection);
  REQUIRE(ends.echo(2));

  Listener fresh(protection);
  Listener& listener = anew ? fresh : ends.listener;
  // A real dialler lends its greeting and its timing, and none of its frames.
  const Meddler player(listener.endpoint, [&](const MeddledStream& stream, std::string frame) {
    const std::lock_guard lock(mutex);
    const int offer = protection.secret.empty() ? 1 : 2;
    if (!stream.inward || stream.frames > offer) return frame;
    if (stream.frames < offer) return recording.at(stream.frames);
    return std::accumulate(recording.begin() + offer, recording.end(), std::string());
  });
  ChannelEnd lender;
  lender.channel.dial(player.endpoint(), "peer", protection);
  CHECK(listener.pump_until([&] { return !listener.lost.empty(); }, {&lender}));
  CHECK(listener.deliveries.empty());
}

TEST_CASE("a dialler tells nothing to a listener that admits it without the secret") {
  zmq::context_t context;
  zmq::socket_t impostor(context, zmq::socket_type::router);
  impostor.set(zmq::sockopt::linger, 0);
  // It checks tickets as the real one does, and so stands for one that checks none.
  const ZapHandler gate(context, impostor, {"secret", "here"});
  impostor.bind("tcp://127.0.0.1:*");
  const std::string address = impostor.get(zmq::sockopt::last_endpoint);
  const auto port = static_cast<std::uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
  ChannelEnd dialler;
  dialler.channel.dial({"127.0.0.1", port}, "peer", {"secret", "here"});
  dialler.channel.send("peer", "confidential");
  int offers = 0;
  REQUIRE(dialler.pump_until([&] {
    for (zmq::message_t route, frame; impostor.recv(route, zmq::recv_flags::dontwait); ++offers) {
      REQUIRE(impostor.recv(frame));
      CHECK(frame.to_string_view().starts_with('\x17'));
      impostor.send(route, zmq::send_flags::sndmore);
      impostor.send(frame, zmq::send_flags::none);
    }
    return !dialler.lost.empty();
  }));
  CHECK(offers == 3);
}

TEST_CASE("a connection that has a ticket and no keys cannot fill the listener's memory") {
  Listener listener({"secret", "here"});
  std::atomic<int> sent = 0;
  // Its offer becomes a message of 48 MiB that has no end.
  const Meddler meddler(listener.endpoint, [&](const MeddledStream& stream, std::string frame) {
    if (!stream.inward || stream.frames != 2 || sent++ > 0) return frame;
    const std::string more = std::string("\3\0\0\0\0\0\4\0\0", 9) + std::string(4 << 16, 'x');
    frame.clear();
    for (int count = 0; count < 192; ++count) frame += more;
    return frame;
  });
  ChannelEnd dialler;
  dialler.channel.dial(meddler.endpoint(), "peer", listener.protection);
  REQUIRE(listener.pump_until([&] { return sent > 0; }, {&dialler}));
  CHECK(listener.pump_until([&] { return !listener.lost.empty(); }));
}

}  // namespace
}  // namespace paceline::test
