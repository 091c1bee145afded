// The part of JobPlan that gives each process its command and its variables.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "common/program/member_config.h"
#include "common/program/program.h"
#include "common/program/secret.h"
#include "launcher/plan/job_plan.h"
#include "launcher/plan/torch_variables.h"

namespace paceline {
namespace {

// Seconds. A script imports, downloads and indexes before it creates its store.
constexpr double kTimeForScripts = 600;

// What a remote login would lose, and a member is likely to need.
Variables forwarded_variables() {
  constexpr std::array kPrefixes{
      "LD_LIBRARY_PATH=", "PYTHONPATH=", "OMP_", "KMP_", "MKL_", "NCCL_", "GLOO_",
      "TORCH_",           "PYTORCH_"};
  Variables variables;
  for (char** next = environ; *next != nullptr; ++next) {
    const std::string entry = *next;
    const std::size_t sign = entry.find('=');
    if (std::ranges::any_of(kPrefixes,
                            [&](const char* prefix) { return entry.starts_with(prefix); })) {
      variables[entry.substr(0, sign)] = entry.substr(sign + 1);
    }
  }
  return variables;
}

void add_variables(const Variables& variables, wire::Assignment::Process& process) {
  for (const auto& [name, value] : variables) {
    wire::Assignment::Variable& variable = *process.add_variables();
    variable.set_name(name);
    variable.set_value(value);
  }
}

}  // namespace

void JobPlan::settle_workers(const Hellos& hellos, Deployment& deployment) const {
  std::map<std::string, std::map<int, std::size_t>> machines;  // their members, by rank
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const MemberPlan& member = members_[index];
    if (member.worker) machines[machine_of(member.post, hellos)][member.rank] = index;
  }
  deployment.visible_gpus.resize(members_.size());
  std::map<int, std::pair<std::size_t, WorkerSpot>> spots;  // by rank
  for (const auto& [machine, workers] : machines) {
    std::vector<std::vector<int>> shares;
    for (const auto& [rank, index] : workers) {
      const std::size_t post = members_[index].post;
      const wire::Hello* host = hellos[post] ? &*hellos[post] : nullptr;
      spots[rank] = {index,
                     {rank, static_cast<int>(shares.size()), static_cast<int>(workers.size()), host,
                      reachable_address(deployment.addresses.hosts[post], host,
                                        deployment.addresses.scheduler)}};
      shares.push_back(deployment.gpus[index]);
    }
    if (!python_) continue;
    for (const auto& [rank, index] : workers)
      deployment.visible_gpus[index] = gpus_by_local_rank(shares);
  }
  deployment.variables.resize(members_.size());
  for (const auto& entry : spots) {
    const auto& [index, spot] = entry.second;
    Variables& variables = deployment.variables[index] = rank_variables(config_, spot);
    variables.merge(Variables(config_.worker_variables));
    variables.merge(forwarded_variables());
    variables.merge(default_variables(config_, python_, spot, spots.begin()->second.second));
  }
}

// Members take an empty variable for one that is not set.
std::string JobPlan::unless_joining(int number) const {
  return config_.joins() ? "" : std::to_string(number);
}

Variables JobPlan::job_variables(const char* role) const {
  return {{"DMLC_ROLE", role},
          {"DMLC_NUM_WORKER", unless_joining(config_.workers)},
          {"DMLC_NUM_SERVER", unless_joining(config_.servers)},
          {kSecretVariable, config_.secret},
          {kMarkErrorsVariable, "1"}};
}

Command JobPlan::scheduler(int listener, const std::filesystem::path& directory) const {
  const double time_to_join = python_ && config_.start_timeout == 0
                                  ? std::max(config_.timeout, kTimeForScripts)
                                  : config_.time_to_start();
  Command command{.program = find_program("paceline-scheduler"),
                  .arguments = {fmt::format("--launcher-socket={}", listener),
                                fmt::format("--out={}", directory.string()),
                                fmt::format("--timeout={}", config_.timeout),
                                fmt::format("--start-timeout={}", time_to_join)},
                  .variables = job_variables("scheduler"),
                  .blocked_signal = SIGUSR1,
                  .inherited_fd = listener,
                  .more_blocked_signals = {SIGUSR2, SIGQUIT}};
  command.variables["PACELINE_RANK"] = "0";
  for (const auto& [flag, on] : {std::pair{"--print-placement", config_.print_placement},
                                 {"--encrypt", config_.encrypt},
                                 {"--trace", config_.trace}}) {
    if (on) command.arguments.emplace_back(flag);
  }
  const auto pass = [&](const char* flag, const auto& value, const auto& usual) {
    if (value != usual) command.arguments.push_back(fmt::format("{}={}", flag, value));
  };
  const CheckpointOptions usual;
  pass("--resume", config_.checkpoints.resume, usual.resume);
  pass("--checkpoint-steps", config_.checkpoints.every_steps, usual.every_steps);
  pass("--keep-checkpoints", config_.checkpoints.keep, usual.keep);
  pass("--stop-timeout", config_.checkpoints.stop_seconds, usual.stop_seconds);
  pass("--min-workers", config_.min_workers, 0);
  // A restart brings lost workers back sooner than anybody who would add them.
  const bool restarts_instead = config_.min_workers > 0 && restarts_ < config_.max_restarts;
  pass("--rejoin-timeout", config_.rejoin_timeout.value_or(restarts_instead ? 0 : -1), -1);
  pass("--restarts", restarts_, 0);
  pass("--planned-workers", planned_workers_, config_.workers);
  pass("--metrics-port", config_.metrics_port.value_or(-1), -1);
  pass("--metrics-host", config_.metrics_host, "");
  return command;
}

wire::Assignment JobPlan::empty_assignment() const {
  wire::Assignment assignment;
  assignment.set_search_path(environment_variable("PATH"));
  if (config_.launcher != Launcher::kLocal) {
    assignment.set_directory(config_.sync_directory.empty()
                                 ? std::filesystem::current_path().string()
                                 : config_.sync_directory);
  }
  return assignment;
}

wire::Assignment JobPlan::errand(std::size_t number, const std::vector<std::string>& command,
                                 Variables variables) const {
  wire::Assignment assignment = empty_assignment();
  assignment.set_more_follow(true);
  wire::Assignment::Process& process = *assignment.add_processes();
  process.set_member(static_cast<std::uint32_t>(number));
  for (const std::string& word : command) process.add_command(word);
  variables.merge(Variables(config_.worker_variables));
  variables.merge(forwarded_variables());
  add_variables(variables, process);
  return assignment;
}

wire::Assignment JobPlan::assignment(std::size_t post, const Deployment& deployment,
                                     std::uint16_t scheduler_port) const {
  wire::Assignment assignment = empty_assignment();
  assignment.set_expendable(expendable(post));
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const MemberPlan& member = members_[index];
    if (member.post != post) continue;
    wire::Assignment::Process& process = *assignment.add_processes();
    process.set_member(static_cast<std::uint32_t>(index));
    process.mutable_gpus()->Add(deployment.gpus[index].begin(), deployment.gpus[index].end());
    const std::vector<int>& visible = deployment.visible_gpus[index];
    process.mutable_visible_gpus()->Add(visible.begin(), visible.end());

    // Whichever comes first counts.
    Variables variables = job_variables(member.role());
    variables.insert(
        {{"DMLC_PS_ROOT_URI", deployment.addresses.scheduler},
         {"DMLC_PS_ROOT_PORT", scheduler_port == 0 ? "" : std::to_string(scheduler_port)},
         {"DMLC_NODE_HOST", deployment.addresses.hosts[post]},
         {"PACELINE_RANK", unless_joining(member.rank)},
         {kHostVariable, host_of(member)}});
    variables.merge(
        Variables(member.worker ? deployment.variables[index] : config_.server_variables));
    variables.merge(forwarded_variables());
    if (member.worker) {
      variables["DMLC_TASK_ID"] = unless_joining(member.rank);
      for (const std::string& word : config_.command) process.add_command(word);
    } else {
      process.add_command("paceline-server");
      if (deployment.first_port != 0) {
        process.add_command(fmt::format("--port={}", deployment.first_port + 1));
        process.add_command(fmt::format("--last-port={}", deployment.last_port));
      }
    }
    add_variables(variables, process);
  }
  return assignment;
}

}  // namespace paceline
