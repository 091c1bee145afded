#include "launcher/remote/slurm.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <sstream>

#include "common/base/error.h"
#include "common/program/command_line.h"

namespace paceline {
namespace {

// sbatch and salloc leave the job's options in these, and srun would take them for the step's.
constexpr std::array kShapeOfJob{"SLURM_GPUS",
                                 "SLURM_GPUS_PER_NODE",
                                 "SLURM_GPUS_PER_SOCKET",
                                 "SLURM_GPUS_PER_TASK",
                                 "SLURM_GPU_BIND",
                                 "SLURM_NTASKS_PER_GPU",
                                 "SLURM_NTASKS_PER_TRES",
                                 "SLURM_NTASKS_PER_CORE",
                                 "SLURM_NTASKS_PER_SOCKET",
                                 "SLURM_CPUS_PER_GPU",
                                 "SLURM_CPUS_PER_TASK",
                                 "SLURM_TRES_PER_TASK",
                                 "SLURM_TRES_BIND",
                                 "SLURM_DISTRIBUTION"};

using DeviceCounts = std::map<std::string, int>;

// From such as "gpu:a100:3(IDX:0-1,3),nic:1(IDX:0),bandwidth(CNT:4G)". Types are left out, since a
// step may name only those that its job has named.
DeviceCounts devices_in(const std::string& list) {
  DeviceCounts counts;
  for (std::size_t end = 0; (end = list.find("(IDX:", end)) != std::string::npos; ++end) {
    const std::size_t begin = list.rfind(',', end) + 1;
    const std::string device = list.substr(begin, end - begin);
    const std::string count = device.substr(device.rfind(':') + 1);
    if (count.empty() || count.find_first_not_of("0123456789") != std::string::npos) continue;
    counts[device.substr(0, device.find(':'))] +=
        static_cast<int>(parse_number("Slurm's count of devices", count, true, {0, 4096}));
  }
  return counts;
}

// Every Slurm takes --gres, but refuses it to a node that has more than the job's average. Jobs can
// be that uneven where Slurm also takes --gpus.
std::vector<std::string> request_for(const DeviceCounts& devices, bool even) {
  std::vector<std::string> options;
  std::vector<std::string> gres;
  for (const auto& [name, count] : devices) {
    if (name == "gpu" && !even) {
      options.push_back(fmt::format("--gpus={}", count));
    } else {
      gres.push_back(fmt::format("{}:{}", name, count));
    }
  }
  if (!gres.empty()) options.push_back(fmt::format("--gres={}", fmt::join(gres, ",")));
  return options;
}

}  // namespace

std::vector<int> parse_slurm_counts(const std::string& text) {
  std::vector<int> counts;
  for (const std::string& part : split_list(text)) {
    const auto read = [](const std::string& digits) {
      return static_cast<int>(parse_number("SLURM_JOB_CPUS_PER_NODE", digits, true, {1, 1e5}));
    };
    const std::size_t open = part.ends_with(')') ? part.find("(x") : std::string::npos;
    const int repeats =
        open == std::string::npos ? 1 : read(part.substr(open + 2, part.size() - open - 3));
    counts.insert(counts.end(), repeats, read(part.substr(0, open)));
  }
  return counts;
}

std::vector<SlurmGrant> parse_slurm_grants(const std::string& job) {
  std::map<DeviceCounts, std::string> nodes_with;
  std::istringstream lines(job);
  for (std::string line; std::getline(lines, line);) {
    std::string nodes;
    std::istringstream(line) >> nodes;
    const std::size_t list = line.find(" GRES=");
    if (!nodes.starts_with("Nodes=") || list == std::string::npos) continue;
    std::string& alike = nodes_with[devices_in(line.substr(line.find('=', list) + 1))];
    alike += (alike.empty() ? "" : ",") + nodes.substr(nodes.find('=') + 1);
  }
  std::vector<SlurmGrant> grants;
  for (const auto& [devices, nodes] : nodes_with) {
    if (devices.empty()) continue;
    grants.push_back({nodes, request_for(devices, nodes_with.size() == 1),
                      devices.contains("gpu") ? devices.at("gpu") : 0});
  }
  return grants;
}

Command srun_for(const Host& host) {
  Command srun{
      .program = "srun",
      .arguments = {"--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--nodelist=" + host.name,
                    "--overlap", "--export=ALL", "--cpu-bind=none", "--mpi=none"},
      .unset = {kShapeOfJob.begin(), kShapeOfJob.end()}};
  if (host.cores > 0) srun.arguments.push_back(fmt::format("--cpus-per-task={}", host.cores));
  // Without this, the step inherits a request that was meant for a task, or for all nodes.
  srun.arguments.insert(srun.arguments.end(), host.device_request.begin(),
                        host.device_request.end());
  return srun;
}

Variables slurm_task_variables(const Variables& ranks) {
  Variables variables;
  for (const auto& [slurm, torchrun] : {std::pair{"SLURM_PROCID", "RANK"},
                                        {"SLURM_LOCALID", "LOCAL_RANK"},
                                        {"SLURM_NODEID", "GROUP_RANK"},
                                        {"SLURM_NTASKS", "WORLD_SIZE"},
                                        {"SLURM_NPROCS", "WORLD_SIZE"},
                                        {"SLURM_STEP_NUM_TASKS", "WORLD_SIZE"},
                                        {"SLURM_NTASKS_PER_NODE", "LOCAL_WORLD_SIZE"},
                                        {"SLURM_NNODES", "GROUP_WORLD_SIZE"},
                                        {"SLURM_STEP_NUM_NODES", "GROUP_WORLD_SIZE"}}) {
    if (ranks.contains(torchrun)) variables[slurm] = ranks.at(torchrun);
  }
  const auto pass_on = [&](const char* name) {
    if (const char* value = std::getenv(name)) variables[name] = value;
  };
  std::ranges::for_each(kShapeOfJob, pass_on);
  pass_on("SLURM_JOB_NUM_NODES");
  return variables;
}

}  // namespace paceline
