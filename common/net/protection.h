#pragma once

#include <cstdint>
#include <string>

namespace paceline {

// How the connections to one listener are protected. Both ends need the same.
struct Protection {
  // Strangers are refused in ZeroMQ's handshake. Empty: anybody may connect.
  std::string secret;
  std::string listener;  // its name, so that a proof is of no use at another
  // Without a secret, this still hides the traffic from whoever only listens.
  bool encrypted = true;

  static Protection of_scheduler(const std::string& secret) { return {secret, "scheduler", true}; }

  static Protection of_server(const std::string& secret, std::uint64_t job, std::uint32_t rank,
                              bool encrypted) {
    return {secret, "server " + std::to_string(rank) + " of " + std::to_string(job), encrypted};
  }
};

}  // namespace paceline
