#pragma once

// How a node of `paceline run` finds out whether it leads, and reaches the one that does.

#include <memory>
#include <string>

#include "common/program/program.h"
#include "launcher/nodes/rendezvous_link.h"
#include "launcher/nodes/run_flags.h"

namespace paceline {

// One of the two.
struct Meeting {
  FileDescriptor listener;               // for node 0, at the endpoint's port
  std::unique_ptr<RendezvousLink> link;  // for another node, which has sent its request
};

// Waits for the endpoint's name to resolve, and for node 0 to answer. Throws Error when the time is
// up or the secret is refused, and Interrupted on a signal.
Meeting meet(const RunConfig& config, SignalQueue& signals);

// The numeric address of the endpoint's host, or "" if it has none yet.
std::string endpoint_address(const RunConfig& config);

bool is_own_address(const std::string& address);

// Throws Interrupted if a signal has asked us to end.
void throw_if_interrupted(SignalQueue& signals);

}  // namespace paceline
