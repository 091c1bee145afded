#include <fmt/format.h>

#include "common/program/console.h"
#include "common/program/program.h"
#include "common/program/secret.h"
#include "launcher/commands/commands.h"
#include "launcher/plan/member_commands.h"
#include "launcher/remote/launchers.h"
#include "launcher/remote/ssh.h"

namespace paceline {
namespace {

// A newline, which join_for_shell refuses, stands in quotes of its own.
std::string shown(const std::string& word) {
  const std::size_t end = word.find('\n');
  const std::string line = join_for_shell(std::vector{word.substr(0, end)});
  return end == std::string::npos ? line : line + "'\n'" + shown(word.substr(end + 1));
}

std::string shown(const Command& command) {
  std::string line = shown(command.program.string());
  for (const std::string& word : command.arguments) line += " " + shown(word);
  return line;
}

std::string shown(const wire::Assignment::Process& process) {
  std::string line;
  for (const auto& variable : process.variables()) {
    if (variable.name() == kSecretVariable || variable.name() == kMarkErrorsVariable ||
        variable.value().empty())
      continue;
    line += fmt::format("{}={} ", variable.name(), shown(variable.value()));
  }
  const auto& gpus = process.visible_gpus();
  if (!gpus.empty()) line += fmt::format("CUDA_VISIBLE_DEVICES={} ", fmt::join(gpus, ","));
  return line + shown(Command{process.command(0),
                              {process.command().begin() + 1, process.command().end()}});
}

}  // namespace

int dry_run(const JobPlan& plan) {
  const Deployment deployment = deploy(plan, Hellos(plan.hosts.size()));
  std::string text;
  for (const std::string& warning : deployment.warnings) text += "warning: " + warning + "\n";
  for (const std::string& line : describe_deployment(plan, deployment, deployment.first_port))
    text += line + "\n";
  for (std::size_t host = 0; host < plan.hosts.size(); ++host) {
    const AgentLink::Config link = link_config(plan.hosts[host].host, plan.config);
    text += fmt::format("\nOn {}:\n", plan.hosts[host].label());
    if (link.copy) text += fmt::format("  {}\n", shown(*link.copy));
    text += fmt::format("  {}\n", shown(link.agent));
    const wire::Assignment assignment = assign_members(
        plan, deployment, host,
        plan.config.joins() ? plan.config.joined_scheduler.port : deployment.first_port);
    for (const auto& process : assignment.processes()) {
      text += fmt::format("  which starts {}: {}\n", plan.members[process.member()].name(),
                          shown(process));
    }
  }
  write_output(text);
  return 0;
}

}  // namespace paceline
