#pragma once

// Plain TCP between two probes: whether it connects, and how fast it is.

#include <span>
#include <string>

#include "common/base/clock.h"
#include "common/net/endpoint.h"

namespace paceline {

struct LinkProbe {
  enum class Direction : bool { kSend, kReceive };

  std::string token;  // a connection that does not start with it is closed
  Seconds timeout;

  // Answers other probes, until the process ends.
  [[noreturn]] void serve(std::span<const FileDescriptor> listeners) const;

  // These throw Error with the reason.
  // The shortest of a few.
  Seconds round_trip(const Endpoint& peer) const;
  // Bytes of payload a second, over all peers at once, for `length` after a warm-up.
  double rate(Direction direction, std::span<const Endpoint> peers, Seconds length) const;
};

}  // namespace paceline
