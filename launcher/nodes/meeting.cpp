#include "launcher/nodes/meeting.h"

#include <algorithm>
#include <csignal>
#include <thread>

#include "common/base/error.h"
#include "common/net/interfaces.h"
#include "common/program/console.h"
#include "launcher/hosts/name_lookup.h"
#include "launcher/nodes/node_request.h"

namespace paceline {
namespace {

// A pod's name has no address until the pod is up, and a new one when the pod is replaced.
constexpr Seconds kBetweenLookUps{1};
constexpr Seconds kQuietMeeting{5};

// The name of the endpoint may mean another address elsewhere, as a Debian host's own name does.
FileDescriptor listen_for_nodes(const Endpoint& endpoint, const std::string& address) {
  if (endpoint.host == "localhost" || is_loopback_address(endpoint.host))
    return listen_on(endpoint);
  if (address.empty() || address.find(':') != std::string::npos) {
    try {
      return listen_on({"::", endpoint.port});
    } catch (const Error&) {
      if (!address.empty()) throw;
    }
  }
  return listen_on({"0.0.0.0", endpoint.port});
}

// Empty unless this node leads.
FileDescriptor try_to_lead(const RunConfig& config, const std::string& address) {
  const bool told = config.any_rank ? config.is_host.value_or(false) : config.node_rank == 0;
  const std::string& host = config.endpoint.host;
  const bool may = config.any_rank && !config.is_host &&
                   (is_own_address(address) || (host + ".").starts_with(config.node.name + "."));
  if (!told && !may) return {};
  try {
    return listen_for_nodes(config.endpoint, address);
  } catch (const Error& error) {
    // Another node on this host may have been first.
    if (!told) return {};
    fail(
        "{}\n  Another job, or another node with --node-rank 0, may have that port. Each job needs "
        "its own.",
        error.what());
  }
}

std::unique_ptr<RendezvousLink> dial_leader(const RunConfig& config, const std::string& address) {
  const Endpoint leader{address, config.endpoint.port};
  wire::NodeMessage message;
  wire::NodeRequest& request = *message.mutable_join() = request_of(config);
  request.set_leader_address(address);
  try {
    if (request.address().empty()) request.set_address(local_address_towards(leader));
  } catch (const Error&) {
    return nullptr;
  }
  auto link = std::make_unique<RendezvousLink>(leader, config.secret);
  link->send(message);
  return link;
}

}  // namespace

std::string endpoint_address(const RunConfig& config) {
  return look_up_names({config.endpoint.host}, Seconds(10)).front();
}

bool is_own_address(const std::string& address) {
  return is_loopback_address(address) ||
         std::ranges::count(local_interfaces(), address, &Interface::address) > 0;
}

void throw_if_interrupted(SignalQueue& signals) {
  while (const int signal = signals.take()) {
    if (signal != SIGCHLD && signal != SIGUSR1) throw Interrupted(signal);
  }
}

Meeting meet(const RunConfig& config, SignalQueue& signals) {
  const std::string place = config.endpoint.text();
  const Time start = Clock::now();
  std::unique_ptr<RendezvousLink> link;
  std::string address;
  bool said = false;
  for (Time next_look_up = start;;) {
    throw_if_interrupted(signals);
    if (Clock::now() >= next_look_up) {
      const std::string found = endpoint_address(config);
      next_look_up = Clock::now() + kBetweenLookUps;
      if (FileDescriptor listener = link ? FileDescriptor() : try_to_lead(config, found))
        return {.listener = std::move(listener)};
      if (!found.empty() && (!link || found != address)) {
        address = found;
        link = dial_leader(config, address);
      }
    }
    if (!link) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    } else if (link->wait({signals.fd()}); link->answered()) {
      return {.link = std::move(link)};
    } else if (link->refused()) {
      fail(
          "node 0 at {} has turned this node away.\n  Give every node the same secret, in "
          "PACELINE_SECRET or PACELINE_SECRET_FILE, and see that no other program has that port.",
          place);
    } else if (link->broken()) {
      // It was that of the job before.
      link = nullptr;
    }
    const Seconds waited = Clock::now() - start;
    if (waited > config.job.join_timeout) {
      fail(
          "node 0 did not answer at {} within {:g} s{}.\n  Start it, and open that port. "
          "--rdzv-conf join_timeout=SECONDS waits longer.",
          place, config.job.join_timeout.count(),
          address.empty() ? ": that name has no address" : "");
    }
    if (waited > kQuietMeeting && !std::exchange(said, true))
      inform("Waiting for node 0 at " + place);
  }
}

}  // namespace paceline
