#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/net/interfaces.h"

namespace paceline {

// What is known of one host's network. All addresses are numeric.
struct HostNetwork {
  std::string name;
  std::string resolved;  // what its name means on this machine; "" if nothing
  // From its agent; absent until that has answered.
  struct Report {
    bool here = false;  // shares this machine's loopback
    std::vector<Interface> interfaces;
    std::string ssh_address;
  };
  std::optional<Report> report;
};

struct Addresses {
  std::string scheduler;           // "" if that depends on hosts that have not reported
  std::vector<std::string> hosts;  // "": whichever faces the scheduler
};

// The address from which this machine would reach another, or "".
using Route = std::function<std::string(const std::string& address)>;

// Takes each host's address on `interface` if that is given, or else the one that it is listed
// under. A loopback address is chosen only if all hosts are this machine. Throws UsageError.
Addresses choose_addresses(std::span<const HostNetwork> hosts, std::span<const Interface> ours,
                           const std::string& interface, const Route& route);

// For workers that join the job of `scheduler`. Throws UsageError if a host cannot reach that.
Addresses addresses_for_joining(std::span<const HostNetwork> hosts, const std::string& scheduler);

}  // namespace paceline
