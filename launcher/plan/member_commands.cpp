#include "launcher/plan/member_commands.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "common/program/member_config.h"
#include "common/program/program.h"
#include "common/program/secret.h"
#include "common/program/secret_socket.h"
#include "launcher/plan/torch_variables.h"
#include "launcher/process/working_directory.h"
#include "launcher/remote/launchers.h"

namespace paceline {
namespace {

// A node's command, with torchrun's macro filled in.
std::vector<std::string> worker_command(const Node& node, int local_rank) {
  constexpr std::string_view kMacro = "${local_rank}";
  std::vector<std::string> command = node.command;
  for (std::string& word : command) {
    for (std::size_t at = 0; (at = word.find(kMacro, at)) != std::string::npos;)
      word.replace(at, kMacro.size(), std::to_string(local_rank));
  }
  return command;
}

// `variables` come before those that are forwarded, and those before `defaults`.
wire::Assignment::Process& add_process(wire::Assignment& assignment, std::size_t number,
                                       const std::vector<std::string>& command, Variables variables,
                                       Variables forwarded, Variables defaults = {}) {
  wire::Assignment::Process& process = *assignment.add_processes();
  process.set_member(static_cast<std::uint32_t>(number));
  process.mutable_command()->Add(command.begin(), command.end());
  variables.merge(forwarded);
  variables.merge(defaults);
  for (const auto& [name, value] : variables) {
    wire::Assignment::Variable& variable = *process.add_variables();
    variable.set_name(name);
    variable.set_value(value);
  }
  return process;
}

wire::Assignment empty_assignment(const LaunchConfig& config) {
  wire::Assignment assignment;
  if (!config.nodes.empty()) return assignment;
  assignment.set_search_path(environment_variable("PATH"));
  if (!config.is_local()) {
    assignment.set_directory(config.sync_directory.empty() ? working_directory().string()
                                                           : config.sync_directory);
  }
  return assignment;
}

// Members take an empty variable for one that is not set.
std::string unless(bool unknown, int number) { return unknown ? "" : std::to_string(number); }

// One that comes `late` finds a job of any size.
Variables job_variables(const LaunchConfig& config, const char* role, int rank, bool late = false) {
  return {{"DMLC_ROLE", role},
          {"DMLC_NUM_WORKER", unless(late, config.workers)},
          {"DMLC_NUM_SERVER", unless(late, config.servers)},
          {"PACELINE_RANK", unless(config.joins(), rank)},
          {kSecretVariable, config.secret},
          {kSecretSocketVariable, ""},  // not that of a job whose worker has started this launcher
          {kMarkErrorsVariable, "1"}};
}

// Starts of members, by the launcher's numbers for members and for processes.
struct Starts {
  std::map<std::size_t, int> processes;
  bool late = false;  // in a job that runs
};

wire::Assignment assign_starts(const JobPlan& plan, const Deployment& deployment, std::size_t host,
                               const Starts& starts, std::uint16_t scheduler_port) {
  const LaunchConfig& config = plan.config;
  std::vector<std::string> server{"paceline-server"};
  if (deployment.first_port != 0) {
    server.push_back(fmt::format("--port={}", deployment.first_port + 1));
    server.push_back(fmt::format("--last-port={}", deployment.last_port));
  }
  wire::Assignment assignment = empty_assignment(config);
  const Node* node = node_of(plan, host);
  const Variables forwarded = node != nullptr ? node->environment : forwarded_variables();
  assignment.set_expendable(is_expendable(plan, host));
  assignment.set_more_follow(config.min_workers > 0 || config.has_backups() || config.joins());
  for (const auto& [index, number] : starts.processes) {
    MemberPlan member = plan.members[index];
    member.joins = starts.late;
    // Whichever comes first counts.
    Variables variables = job_variables(config, member.role(), member.rank, starts.late);
    variables.insert(
        {{"DMLC_PS_ROOT_URI", deployment.addresses.scheduler},
         {"DMLC_PS_ROOT_PORT", scheduler_port == 0 ? "" : std::to_string(scheduler_port)},
         {"DMLC_NODE_HOST", deployment.addresses.hosts[host]},
         {kHostVariable, plan.hosts[host].label()},
         // The scheduler knows only its own launcher's numbers.
         {kProcessVariable, unless(config.joins(), number)}});
    if (!member.worker) {
      variables.merge(Variables(config.server_variables));
      add_process(assignment, index, server, variables, forwarded);
      continue;
    }
    TorchVariables torch = torch_variables(plan, deployment, member);
    variables["DMLC_TASK_ID"] = unless(config.joins(), member.rank);
    if (const auto more = launcher_of(config).worker_variables)
      torch.defaults.merge(more(torch.ranks));
    variables.merge(torch.ranks);
    if (node != nullptr) variables.merge(Variables(node->variables));
    variables.merge(Variables(config.worker_variables));
    const std::vector<std::string> command =
        node != nullptr ? worker_command(*node, rank_on_host(plan, member)) : config.command;
    auto& process = add_process(assignment, index, command, variables, forwarded, torch.defaults);
    process.set_worker(true);
    if (deployment.gpus[index].empty()) continue;
    process.mutable_gpus()->Add(deployment.gpus[index].begin(), deployment.gpus[index].end());
    process.mutable_visible_gpus()->Add(torch.visible_gpus.begin(), torch.visible_gpus.end());
  }
  return assignment;
}

}  // namespace

Variables forwarded_variables() {
  constexpr std::array kPrefixes{"LD_LIBRARY_PATH=",
                                 "PYTHONPATH=",
                                 "OMP_",
                                 "KMP_",
                                 "MKL_",
                                 "NCCL_",
                                 "GLOO_",
                                 "TORCH_",
                                 "PYTORCH_",
                                 "PACELINE_LOCAL_STEPS=",
                                 "PACELINE_OBSERVE=",
                                 "PACELINE_WIRE_DTYPE="};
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

Command scheduler_command(const JobPlan& plan, int listener,
                          const std::filesystem::path& directory) {
  const LaunchConfig& config = plan.config;
  Command command{.program = find_program("paceline-scheduler"),
                  .arguments = {fmt::format("--launcher-socket={}", listener),
                                fmt::format("--out={}", directory.string()),
                                fmt::format("--timeout={}", config.timeout),
                                fmt::format("--start-timeout={}", config.time_to_start())},
                  .variables = job_variables(config, "scheduler", 0),
                  .blocked_signals = {SIGUSR1, SIGQUIT},
                  .inherited_fd = listener,
                  .takes_input = true};
  for (const auto& [flag, on] : {std::pair{"--print-placement", config.print_placement},
                                 {"--no-encrypt", !config.encrypt},
                                 {"--trace", config.trace},
                                 {"--await-workers", config.awaits_workers()}}) {
    if (on) command.arguments.emplace_back(flag);
  }
  const auto pass = [&](const char* flag, const auto& value, const auto& usual) {
    if (value != usual) command.arguments.push_back(fmt::format("{}={}", flag, value));
  };
  const CheckpointOptions usual;
  pass("--resume", config.checkpoints.resume, usual.resume);
  if (const auto steps = config.checkpoints.every_steps)
    command.arguments.push_back(fmt::format("--checkpoint-steps={}", *steps));
  pass("--checkpoint-minutes", config.checkpoints.every_minutes.value_or(-1), -1);
  pass("--keep-checkpoints", config.checkpoints.keep.value_or(-1), -1);
  pass("--stop-timeout", config.checkpoints.stop_seconds, usual.stop_seconds);
  pass("--step-timeout", config.step_timeout.value_or(-1), -1);
  pass("--min-workers", config.min_workers, 0);
  // A restart may have left one server, with which the scheduler would refuse the option.
  if (config.replicas) pass("--replicas", config.has_backups() ? 1 : 0, -1);
  // Lost workers are started again on their own hosts. Only a restart can use another.
  const bool restarts_instead =
      config.min_workers > 0 && plan.restarts < config.max_restarts && !plan.spares.empty();
  pass("--rejoin-timeout", config.rejoin_timeout.value_or(restarts_instead ? 0 : -1), -1);
  pass("--restarts", plan.restarts, 0);
  pass("--planned-workers", plan.planned_workers, config.workers);
  pass("--metrics-port", config.metrics_port.value_or(-1), -1);
  pass("--metrics-host", config.metrics_host, "");
  return command;
}

wire::Assignment assign_members(const JobPlan& plan, const Deployment& deployment, std::size_t host,
                                std::uint16_t scheduler_port) {
  Starts starts{.late = plan.config.joins()};
  for (std::size_t index = 0; index < plan.members.size(); ++index) {
    if (plan.members[index].host == host) starts.processes[index] = static_cast<int>(index) + 1;
  }
  return assign_starts(plan, deployment, host, starts, scheduler_port);
}

wire::Assignment assign_replacements(const JobPlan& plan, const Deployment& deployment,
                                     const std::map<std::size_t, int>& processes,
                                     std::uint16_t scheduler_port) {
  const std::size_t host = plan.members[processes.begin()->first].host;
  wire::Assignment assignment =
      assign_starts(plan, deployment, host, {processes, true}, scheduler_port);
  assignment.set_replacements(true);
  return assignment;
}

wire::Assignment assign_program(const LaunchConfig& config, std::size_t number,
                                const std::vector<std::string>& command, Variables variables) {
  wire::Assignment assignment = empty_assignment(config);
  assignment.set_more_follow(true);
  variables.merge(Variables(config.worker_variables));
  add_process(assignment, number, command, variables, forwarded_variables());
  return assignment;
}

}  // namespace paceline
