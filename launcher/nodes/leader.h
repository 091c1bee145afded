#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/program/program.h"
#include "launcher/nodes/rendezvous_link.h"
#include "launcher/nodes/rendezvous_process.h"
#include "launcher/nodes/run_flags.h"
#include "launcher/supervise/failure_analysis.h"

namespace paceline {

// Node 0's dealings with the other nodes, before and after the job that it launches.
class Leader {
 public:
  // Opens the rendezvous on `listener`. `config` outlives it.
  Leader(const RunConfig& config, FileDescriptor listener);

  // Returns the nodes by rank, once all have come. Throws Error if they do not, or do not agree,
  // and Interrupted on a signal.
  std::vector<Node> gather(SignalQueue& signals);

  // Where the launcher's relays find the rendezvous.
  const Endpoint& endpoint() const { return endpoint_; }

  // Tells every node, which exits with that status.
  void announce(const JobResult& result);

 private:
  void look_for_rival();

  const RunConfig& config_;
  Endpoint endpoint_;
  wire::NodeMessage join_;
  RendezvousProcess process_;
  RendezvousLink link_;
  // To the endpoint, if that seems to be another host.
  std::optional<RendezvousLink> rival_;
};

}  // namespace paceline
