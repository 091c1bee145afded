// What the kernel knows of a TCP connection.
#pragma once

#include <cstdint>
#include <optional>

#include "common/base/clock.h"

namespace paceline {

// A field is zero where the kernel does not tell.
struct TcpState {
  bool open = false;
  Seconds round_trip{};
  Seconds least_round_trip{};
  Seconds flowing{};  // with bytes under way, while the peer had room for more
  std::uint64_t bytes_acknowledged = 0;
  std::uint64_t bytes_received = 0;
  std::uint32_t packets_lost = 0;
  // The other host has left several retransmissions in a row unanswered. That of a frozen process
  // answers.
  bool stuck = false;
};

TcpState read_tcp_state(int socket);

// Bytes that were written, and that the other host has yet to take. Nothing if it is closed.
std::optional<std::uint64_t> count_unacknowledged_bytes(int socket);

}  // namespace paceline
