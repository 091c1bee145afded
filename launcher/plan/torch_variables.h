#pragma once

// What a script that was written for torchrun expects of its environment.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/hosts/launch_config.h"
#include "proto/agent.pb.h"

namespace paceline {

// Whether the command runs Python: by itself, through a wrapper such as env or sh -c, or through a
// script on this machine whose beginning says so.
bool runs_python(const std::vector<std::string>& command);

struct WorkerSpot {
  int rank = 0;
  int local_rank = 0;
  int local_workers = 1;
  const wire::Hello* host = nullptr;  // null until it has answered
  std::string address;                // of the host, as the others reach it; "" if unknown
};

// `chosen`, or if that is "", the host's address that is most like the scheduler's.
std::string reachable_address(const std::string& chosen, const wire::Hello* host,
                              const std::string& scheduler);

// RANK and the like, which are not the user's to change. Workers that join a running job get only
// the local ones, since the scheduler chooses their ranks.
Variables rank_variables(const LaunchConfig& config, const WorkerSpot& worker);

// MASTER_ADDR and the like, which give way to the user's. `first` is worker 0.
Variables default_variables(const LaunchConfig& config, bool python, const WorkerSpot& worker,
                            const WorkerSpot& first);

// A script takes GPU number LOCAL_RANK, so it is shown all of its host's in such an order that
// this is its own. `shares` are those of the host's workers, in order of rank.
std::vector<int> gpus_by_local_rank(std::span<const std::vector<int>> shares);

}  // namespace paceline
