#pragma once

namespace paceline {

// How many threads a member's exchange has for its sockets, and as many for its arithmetic.
struct Lanes {
  int count = 1;
  // By PACELINE_LANES. Every connection then carries messages, however slow its link.
  bool forced = false;

  // How many connections to make to each of `peers`, so that every lane has one.
  int connections_to_each(int peers) const;
};

// The cores that a host lets a member use, and the members that share them.
struct HostCores {
  int cores = 1;
  int workers = 0;
  int servers = 0;
};

// Both throw Error if PACELINE_LANES has a bad value.
Lanes worker_lanes(const HostCores& host);
Lanes server_lanes(const HostCores& host);

}  // namespace paceline
