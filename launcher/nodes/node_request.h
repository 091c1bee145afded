#pragma once

#include "launcher/nodes/run_flags.h"
#include "proto/nodes.pb.h"

namespace paceline {

// What this node tells the rendezvous, with a new token.
wire::NodeRequest request_of(const RunConfig& config);

Node node_in(const wire::NodeRequest& request);

}  // namespace paceline
