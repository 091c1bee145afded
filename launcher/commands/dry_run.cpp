#include "launcher/commands/dry_run.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/program/program.h"
#include "common/program/secret.h"
#include "launcher/remote/ssh.h"

namespace paceline {
namespace {

std::string shown(const std::string& word) {
  std::string text;
  for (std::size_t begin = 0, end = 0; end != std::string::npos; begin = end + 1) {
    end = word.find('\n', begin);
    text +=
        (begin == 0 ? "" : "'\n'") + join_for_shell(std::vector{word.substr(begin, end - begin)});
  }
  return text;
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
  const auto& gpus = process.visible_gpus().empty() ? process.gpus() : process.visible_gpus();
  if (!gpus.empty()) line += fmt::format("CUDA_VISIBLE_DEVICES={} ", fmt::join(gpus, ","));
  return line + shown(Command{process.command(0),
                              {process.command().begin() + 1, process.command().end()}});
}

}  // namespace

std::string describe_dry_run(const JobPlan& plan) {
  const Deployment deployment = plan.deploy(Hellos(plan.posts().size()));
  std::string text;
  for (const std::string& warning : deployment.warnings) text += "warning: " + warning + "\n";
  for (const std::string& line : plan.describe(deployment, deployment.first_port))
    text += line + "\n";
  for (std::size_t post = 0; post < plan.posts().size(); ++post) {
    const Site::Plan site = plan.site(post);
    text += fmt::format("\nOn {}:\n", plan.posts()[post].host.label());
    if (site.copy) text += fmt::format("  {}\n", shown(*site.copy));
    text += fmt::format("  {}\n", shown(site.agent));
    const wire::Assignment assignment = plan.assignment(
        post, deployment,
        plan.config().joins() ? plan.config().joined_scheduler.port : deployment.first_port);
    for (const auto& process : assignment.processes()) {
      text += fmt::format("  which starts {}: {}\n", plan.members()[process.member()].name(),
                          shown(process));
    }
  }
  return text;
}

}  // namespace paceline
