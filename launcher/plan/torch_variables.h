#pragma once

// What a script that was written for torchrun expects of its environment. Every worker gets it,
// since any command may turn out to run a script.

#include <string>
#include <vector>

#include "launcher/plan/deployment.h"

namespace paceline {

struct TorchVariables {
  // RANK and the like, which are not the user's to change. Joiners get only the local ones, since
  // the scheduler chooses their ranks.
  Variables ranks;
  Variables defaults;  // MASTER_ADDR and the like, which give way to the user's
  // A script takes GPU number LOCAL_RANK, so it is shown all that its machine's workers have, in
  // such an order that this is its own.
  std::vector<int> visible_gpus;
};

TorchVariables torch_variables(const JobPlan& plan, const Deployment& deployment,
                               const MemberPlan& worker);

// `chosen`, or if that is "", the host's address that is most like the scheduler's.
std::string reachable_address(const std::string& chosen, const std::optional<wire::Hello>& host,
                              const std::string& scheduler);

// Whether that is one of the `ranks` of TorchVariables, which nothing overrides.
bool is_rank_variable(const std::string& name);

}  // namespace paceline
