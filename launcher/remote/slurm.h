#pragma once

// An agent is the only task of a job step, which must take all that the job has on its node,
// whichever way the job has asked for that.

#include <string>
#include <vector>

#include "launcher/hosts/host_file.h"
#include "launcher/hosts/launch_config.h"
#include "launcher/process/child.h"

namespace paceline {

// Expands Slurm's counts, such as "72(x2),36". Throws Error for anything else.
std::vector<int> parse_slurm_counts(const std::string& text);

// The devices that a job has on each of some nodes.
struct SlurmGrant {
  std::string nodes;                 // such as "node[1-2],node7"
  std::vector<std::string> request;  // srun's options for them, such as "--gres=gpu:4"
  int gpus = 0;

  bool operator==(const SlurmGrant&) const = default;
};

// From the output of `scontrol show job --details`. Nodes without devices are left out.
std::vector<SlurmGrant> parse_slurm_grants(const std::string& job);

// For a step on `host`, without the words of its task.
Command srun_for(const Host& host);

// Scripts and frameworks take SLURM_PROCID for their rank. These are what a worker with torchrun's
// `ranks` would have if srun had started it as a task of its own.
Variables slurm_task_variables(const Variables& ranks);

}  // namespace paceline
