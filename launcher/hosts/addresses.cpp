#include "launcher/hosts/addresses.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/net/endpoint.h"

namespace paceline {
namespace {

bool owns(std::span<const Interface> interfaces, const std::string& address) {
  return std::ranges::find(interfaces, address, &Interface::address) != interfaces.end();
}

bool is_here(const HostNetwork& host, std::span<const Interface> ours) {
  if (host.report) return host.report->here;
  return is_loopback_address(host.resolved) || owns(ours, host.resolved);
}

// A name may stand for a router in front of the host, or for loopback as on Debian.
std::string listed_address(const HostNetwork& host, bool all_here) {
  const bool usable = is_loopback_address(host.resolved)
                          ? all_here
                          : !host.report || owns(host.report->interfaces, host.resolved);
  if (usable && !host.resolved.empty()) return host.resolved;
  return all_here ? "127.0.0.1" : "";
}

std::string address_facing(const HostNetwork& host, const std::string& chosen, const Route& route) {
  std::vector<std::string> targets{chosen, host.report ? host.report->ssh_address : "",
                                   host.resolved};
  if (host.report) {
    for (const Interface& theirs : host.report->interfaces) targets.push_back(theirs.address);
  }
  for (const std::string& target : targets) {
    std::string ours = target.empty() || is_loopback_address(target) ? "" : route(target);
    if (!ours.empty() && !is_loopback_address(ours)) return ours;
  }
  return "";
}

}  // namespace

Addresses choose_addresses(std::span<const HostNetwork> hosts, std::span<const Interface> ours,
                           const std::string& interface, const Route& route) {
  const auto remote =
      std::ranges::find_if(hosts, [&](const auto& host) { return !is_here(host, ours); });
  const bool all_here = remote == hosts.end();
  const auto on_interface = [&](std::span<const Interface> interfaces, const std::string& where) {
    std::string address = address_of(interfaces, interface, where);
    if (is_loopback_address(address) && !all_here && remote->report) {
      fail<UsageError>(
          "--interface {} means {} on {}: a loopback address, which other hosts cannot "
          "reach. {} is not this machine.",
          interface, address, where, remote->name);
    }
    return address;
  };

  Addresses chosen;
  if (!interface.empty()) chosen.scheduler = on_interface(ours, "this machine");
  for (const HostNetwork& host : hosts) {
    if (interface.empty()) {
      chosen.hosts.push_back(listed_address(host, all_here));
    } else {
      chosen.hosts.push_back(host.report ? on_interface(host.report->interfaces, host.name) : "");
    }
    if (chosen.scheduler.empty() && is_here(host, ours)) chosen.scheduler = chosen.hosts.back();
  }
  for (std::size_t i = 0; chosen.scheduler.empty() && i < hosts.size(); ++i) {
    if (!is_here(hosts[i], ours))
      chosen.scheduler = address_facing(hosts[i], chosen.hosts[i], route);
  }
  if (chosen.scheduler.empty() &&
      std::ranges::all_of(hosts, [](const auto& host) { return host.report.has_value(); })) {
    fail<UsageError>(
        "this machine runs the scheduler, and has no address but loopback that faces {}, "
        "which is another host.\n  Choose a network with --interface.",
        remote->name);
  }
  return chosen;
}

Addresses addresses_for_joining(std::span<const HostNetwork> hosts, const std::string& scheduler) {
  for (const HostNetwork& host : hosts) {
    if (!is_loopback_address(scheduler) || !host.report || host.report->here) continue;
    fail<UsageError>(
        "the job listens on {}, a loopback address, which {} cannot reach.\n  Start a job that "
        "other hosts are to join with --interface.",
        scheduler, host.name);
  }
  return {scheduler, std::vector<std::string>(hosts.size())};
}

}  // namespace paceline
