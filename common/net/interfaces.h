#pragma once

// A machine's network interfaces, and what tells it from other machines.

#include <span>
#include <string>
#include <vector>

namespace paceline {

struct Interface {
  std::string name;
  std::string address;  // numeric
};

// One for each address of each interface that is up, IPv4 first, without link-local IPv6.
std::vector<Interface> local_interfaces();

// `wanted` is a list, with commas, of names and of subnets such as 10.0.0.0/24; the first that fits
// wins. Throws UsageError, which lists the real ones and says `where` they are, if none does.
std::string address_of(std::span<const Interface> interfaces, const std::string& wanted,
                       const std::string& where);

// Equal for processes that share cores and memory.
std::string machine_identity();

// Of a `machine_identity`. Equal also for the containers of one kernel, which may share cores.
std::string kernel_of(const std::string& machine);

// Equal for processes that reach each other on loopback.
std::string loopback_identity();

}  // namespace paceline
