#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>
#include <zmq.hpp>

#include "common/base/clock.h"
#include "common/net/framing.h"

namespace paceline {

using PollItems = std::vector<zmq::pollitem_t>;

inline constexpr int kHandshakeFailures = ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL |
                                          ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL |
                                          ZMQ_EVENT_HANDSHAKE_FAILED_AUTH;

// A ZeroMQ ROUTER and its monitor. A route names one connection. Nothing blocks.
class Router {
 public:
  struct Event {
    int kind = 0;  // a ZMQ_EVENT_*
    int descriptor = -1;
    std::string address;  // as it was given to `connect`
  };

  // `name` is unique in the context.
  Router(zmq::context_t& context, const std::string& name);
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;
  ~Router();

  zmq::socket_t& socket() { return socket_; }

  void connect(const std::string& address, const std::string& route);
  // Drops what is unsent. Call it only when `read` has just returned nothing: ZeroMQ aborts if it
  // has looked at a message whose connection then goes.
  void disconnect(const std::string& address);

  // Returns false, and releases no frame, if the connection has closed.
  bool write(const std::string& route, OutgoingMessage message);

  std::optional<IncomingMessage> read();
  // Takes some messages that have come, has each numbered, and opens them together. Returns how
  // many. `read` gives them next, and must have given all before this or a wait comes again.
  std::size_t read_ahead(ThreadTeam& team, const std::function<void(IncomingMessage&)>& number);
  bool has_read_ahead() const { return !ahead_.empty(); }

  std::optional<Event> next_event();

  // Adds two items: for events, and for messages.
  void add_to(PollItems& items);

 private:
  std::optional<IncomingMessage> read_socket();

  zmq::socket_t socket_;
  zmq::socket_t monitor_;
  std::deque<IncomingMessage> ahead_;
};

// Waits for one of `items`, or for `timeout`. A socket may be marked although it has nothing.
void poll_for(PollItems& items, Seconds timeout);

}  // namespace paceline
