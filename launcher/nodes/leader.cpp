#include "launcher/nodes/leader.h"

#include "common/base/error.h"
#include "common/program/console.h"
#include "launcher/nodes/meeting.h"
#include "launcher/nodes/node_request.h"

namespace paceline {
namespace {

Endpoint from_this_host(Endpoint bound) {
  // A listener on every address of IPv6 has those of IPv4 too.
  if (bound.host == "0.0.0.0" || bound.host == "::") bound.host = "127.0.0.1";
  return bound;
}

wire::NodeMessage join_message(const RunConfig& config) {
  wire::NodeMessage message;
  *message.mutable_join() = request_of(config);
  return message;
}

std::vector<Node> nodes_in(const wire::NodeMessage::Roster& roster) {
  std::vector<Node> nodes;
  for (const wire::NodeRequest& request : roster.nodes()) nodes.push_back(node_in(request));
  std::string dialled;
  for (const wire::NodeRequest& request : roster.nodes()) {
    if (dialled.empty() || is_loopback_address(dialled)) dialled = request.leader_address();
  }
  if (nodes.front().address.empty()) nodes.front().address = dialled;
  return nodes;
}

[[noreturn]] void throw_ending(const wire::NodeMessage::Ending& ending) {
  if (ending.status() == kExitUsage) throw UsageError(ending.message());
  throw Error(ending.message());
}

}  // namespace

Leader::Leader(const RunConfig& config, FileDescriptor listener)
    : config_(config),
      endpoint_(from_this_host(bound_endpoint(listener))),
      join_(join_message(config)),
      process_(std::move(listener), config.secret,
               {.leader = join_.join(),
                .nodes = static_cast<std::size_t>(config.nodes),
                .join_timeout = config.job.join_timeout,
                .timeout = Seconds(config.job.timeout),
                .optional_nodes = static_cast<std::size_t>(config.nodes - config.fewest_nodes),
                .last_call = config.last_call,
                .elastic = config.elastic}),
      link_(endpoint_, config.secret) {
  link_.send(join_);
}

std::vector<Node> Leader::gather(SignalQueue& signals) {
  for (;;) {
    link_.wait({signals.fd()});
    throw_if_interrupted(signals);
    while (const std::optional<wire::NodeMessage> message = link_.receive()) {
      if (message->has_end()) throw_ending(message->end());
      if (message->has_notice()) inform(message->notice());
      if (message->has_roster()) {
        rival_.reset();
        return nodes_in(message->roster());
      }
      if (!rival_) look_for_rival();
    }
    if (link_.broken()) fail("the process in which the nodes meet has ended");
    if (!rival_) continue;
    rival_->wait({}, Seconds(0));  // which also makes the connection
    while (const auto message = rival_->receive()) {
      if (message->has_end()) throw_ending(message->end());
    }
  }
}

// The default rank is 0, so a node that was given none would wait here while node 0 waits for it.
// An address that is not ours may yet lead to us, and then the rendezvous knows our token.
void Leader::look_for_rival() {
  const std::string address = config_.any_rank ? "" : endpoint_address(config_);
  if (address.empty() || is_own_address(address)) return;
  rival_.emplace(Endpoint{address, config_.endpoint.port}, config_.secret);
  rival_->send(join_);
}

void Leader::announce(const JobResult& result) {
  link_.send(ending_with(result.status, result.message));
  // The rendezvous answers, and what is unsent would be dropped with the link.
  for (const Time end = Clock::now() + Seconds(2); Clock::now() < end && !link_.broken();) {
    link_.wait({});
    while (const std::optional<wire::NodeMessage> message = link_.receive()) {
      if (message->has_end()) return;
    }
  }
}

}  // namespace paceline
