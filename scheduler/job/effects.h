#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/protocol/packet.h"
#include "proto/control.pb.h"

namespace paceline {

struct Order {
  std::string peer;
  wire::ToMember message;
  std::vector<Payload> payloads;
};

// The orders that a job has yet to send.
struct Outbox {
  wire::Stamp stamp;  // for the next
  std::vector<Order> orders;

  // A new order to fill in, before the next is made.
  wire::ToMember& to(const std::string& peer) {
    wire::ToMember& message = orders.emplace_back(Order{.peer = peer}).message;
    *message.mutable_stamp() = stamp;
    return message;
  }
};

}  // namespace paceline
