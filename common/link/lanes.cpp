#include "common/link/lanes.h"

#include <algorithm>

#include "common/net/striped_channel.h"
#include "common/program/member_config.h"

namespace paceline {
namespace {

// Workers need most of the cores, for their devices and decoders.
constexpr int kCoresForALane = 4;

Lanes share_of(int cores, int members) {
  // The exchange is bound by memory, which about this many cores can saturate.
  constexpr int kMostUsual = 8;
  const int forced = number_variable("PACELINE_LANES", 1, kMostStripes, 0);
  if (forced > 0) return {forced, true};
  return {std::clamp(cores / std::max(members, 1), 1, kMostUsual)};
}

}  // namespace

int Lanes::connections_to_each(int peers) const {
  const int sharing = std::max(peers, 1);
  return std::min((count + sharing - 1) / sharing, kMostStripes);
}

Lanes worker_lanes(const HostCores& host) {
  return share_of(host.cores / kCoresForALane, host.workers);
}

Lanes server_lanes(const HostCores& host) {
  return share_of(host.workers > 0 ? host.cores / kCoresForALane : host.cores, host.servers);
}

}  // namespace paceline
