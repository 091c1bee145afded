#include "common/net/router.h"

#include <poll.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "common/base/error.h"
#include "common/net/channel.h"

namespace paceline {
namespace {

// cppzmq throws when a signal interrupts a call.
template <typename Call>
auto uninterrupted(Call call) {
  for (;;) {
    try {
      return call();
    } catch (const zmq::error_t& error) {
      if (error.num() != EINTR) throw;
    }
  }
}

bool read_frame(zmq::socket_t& socket, zmq::message_t& frame) {
  return uninterrupted([&] { return socket.recv(frame, zmq::recv_flags::dontwait); }).has_value();
}

void write_frame(zmq::socket_t& socket, zmq::message_t frame, bool more) {
  const auto flags =
      more ? zmq::send_flags::dontwait | zmq::send_flags::sndmore : zmq::send_flags::dontwait;
  invariant(uninterrupted([&] { return socket.send(frame, flags); }).has_value(),
            "a queue without a limit is full");
}

}  // namespace

Router::Router(zmq::context_t& context, const std::string& name)
    : socket_(context, zmq::socket_type::router), monitor_(context, zmq::socket_type::pair) {
  socket_.set(zmq::sockopt::linger, 0);
  socket_.set(zmq::sockopt::router_mandatory, true);
  socket_.set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(kMaxFrameBytes));
  // The protocol bounds what is in flight. A full queue would hide a peer's death.
  socket_.set(zmq::sockopt::sndhwm, 0);
  socket_.set(zmq::sockopt::rcvhwm, 0);
  constexpr int kEvents = ZMQ_EVENT_CONNECTED | ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_ACCEPTED |
                          ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED |
                          kHandshakeFailures;
  const std::string address = "inproc://" + name;
  if (::zmq_socket_monitor(socket_.handle(), address.c_str(), kEvents) != 0) {
    fail_errno("cannot watch a socket");
  }
  monitor_.set(zmq::sockopt::linger, 0);
  monitor_.set(zmq::sockopt::rcvhwm, 0);
  monitor_.connect(address);
}

// The I/O thread would block for ever on an event that has no reader.
Router::~Router() { ::zmq_socket_monitor(socket_.handle(), nullptr, 0); }

void Router::connect(const std::string& address, const std::string& route) {
  socket_.set(zmq::sockopt::connect_routing_id, route);
  uninterrupted([&] { socket_.connect(address); });
}

void Router::disconnect(const std::string& address) {
  // After a failed handshake, ZeroMQ may have forgotten the address by itself.
  while (::zmq_disconnect(socket_.handle(), address.c_str()) != 0 && errno == EINTR) continue;
}

bool Router::write(const std::string& route, OutgoingMessage message) {
  try {
    zmq::message_t address(route.data(), route.size());
    constexpr auto kFlags = zmq::send_flags::dontwait | zmq::send_flags::sndmore;
    // With no limit on queues, "would block" means that the connection is closing.
    if (!uninterrupted([&] { return socket_.send(address, kFlags); })) return false;
  } catch (const zmq::error_t& error) {
    if (error.num() == EHOSTUNREACH) return false;
    throw;
  }
  try {
    for (std::size_t frame = 0; frame < message.size(); ++frame) {
      write_frame(socket_, message.release(frame), frame + 1 < message.size());
    }
  } catch (const zmq::error_t& error) {
    fail("cannot send a message: {}", error.what());
  }
  return true;
}

std::optional<IncomingMessage> Router::read() {
  if (ahead_.empty()) return read_socket();
  IncomingMessage message = std::move(ahead_.front());
  ahead_.pop_front();
  return message;
}

std::size_t Router::read_ahead(ThreadTeam& team,
                               const std::function<void(IncomingMessage&)>& number) {
  constexpr std::size_t kMostMessages = 256;
  std::vector<IncomingMessage> messages;
  for (std::size_t bytes = 0; bytes < team.usual_bytes() && messages.size() < kMostMessages;) {
    std::optional<IncomingMessage> message = read_socket();
    if (!message) break;
    bytes += message->bytes();
    number(messages.emplace_back(std::move(*message)));
  }
  open_together(messages, team);
  std::ranges::move(messages, std::back_inserter(ahead_));
  return messages.size();
}

std::optional<IncomingMessage> Router::read_socket() {
  zmq::message_t route;
  if (!read_frame(socket_, route)) return std::nullopt;
  std::vector<zmq::message_t> frames;
  // The frames of a message arrive together.
  do {
    read_frame(socket_, frames.emplace_back());
  } while (frames.back().more());
  return IncomingMessage(route.to_string(), std::move(frames));
}

std::optional<Router::Event> Router::next_event() {
  zmq::message_t head;
  zmq::message_t tail;
  if (!read_frame(monitor_, head) || !read_frame(monitor_, tail)) return std::nullopt;
  std::uint16_t kind = 0;
  std::int32_t descriptor = 0;
  std::memcpy(&kind, head.data(), sizeof(kind));
  std::memcpy(&descriptor, head.data<char>() + sizeof(kind), sizeof(descriptor));
  return Event{kind, descriptor, tail.to_string()};
}

void Router::add_to(PollItems& items) {
  items.push_back({monitor_.handle(), 0, ZMQ_POLLIN, 0});
  items.push_back({socket_.handle(), 0, ZMQ_POLLIN, 0});
}

// zmq_poll makes twice as many system calls, which a short step feels.
void poll_for(PollItems& items, Seconds timeout) {
  std::vector<pollfd> watched;
  watched.reserve(items.size());
  for (zmq::pollitem_t& item : items) {
    item.revents = 0;
    if (item.socket == nullptr) {
      watched.push_back({item.fd, POLLIN, 0});
      if (item.events == ZMQ_POLLOUT) watched.back().events = POLLOUT;
      continue;
    }
    // Its descriptor tells only of what comes after this question.
    const zmq::socket_ref socket(zmq::from_handle, item.socket);
    if ((uninterrupted([&] { return socket.get(zmq::sockopt::events); }) & ZMQ_POLLIN) != 0) {
      item.revents = ZMQ_POLLIN;
      timeout = Seconds(0);
    }
    watched.push_back({socket.get(zmq::sockopt::fd), POLLIN, 0});
  }
  const auto limit = std::chrono::ceil<std::chrono::milliseconds>(std::max(timeout, Seconds(0)));
  if (::poll(watched.data(), watched.size(), static_cast<int>(limit.count())) <= 0) return;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (watched[i].revents != 0) items[i].revents = items[i].events;
  }
}

}  // namespace paceline
