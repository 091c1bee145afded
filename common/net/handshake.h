#pragma once

// Sets ZeroMQ's sockets up to give and to demand a ticket, which proves a Protection's secret and
// is good for one connection.

#include <memory>

#include "common/net/protection.h"

namespace zmq {
class context_t;
class socket_t;
}  // namespace zmq

namespace paceline {

// Applies to the socket's next `connect`.
void offer_proof(zmq::socket_t& socket, const Protection& protection);

// Turns strangers away in the handshake, before ZeroMQ takes a message from them. It answers
// ZeroMQ's questions (ZAP) on a thread of its own.
class ZapHandler {
 public:
  // Comes before the socket's `bind`. A context has at most one, and outlives it.
  ZapHandler(zmq::context_t& context, zmq::socket_t& socket, const Protection& protection);
  ZapHandler(const ZapHandler&) = delete;
  ZapHandler& operator=(const ZapHandler&) = delete;
  ~ZapHandler();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace paceline
