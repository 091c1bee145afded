#pragma once

#include <cstdint>
#include <string>

namespace paceline {

// How the connections to one listener prove the job's secret, in ZeroMQ's handshake. Both ends need
// the same.
struct Protection {
  std::string secret;    // empty: anybody may connect
  std::string listener;  // its name, so that a proof is of no use at another
  // CURVE, with keys derived from the secret. Otherwise a ticket that is good for one connection.
  bool encrypted = false;

  static Protection of_scheduler(const std::string& secret) { return {secret, "scheduler", true}; }

  static Protection of_server(const std::string& secret, std::uint64_t job, std::uint32_t rank,
                              bool encrypted) {
    return {secret, "server " + std::to_string(rank) + " of " + std::to_string(job), encrypted};
  }
};

}  // namespace paceline
