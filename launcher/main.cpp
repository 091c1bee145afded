#include <string>
#include <vector>

#include "common/base/error.h"
#include "common/program/command_line.h"
#include "common/program/program.h"
#include "launcher/agent/agent.h"
#include "launcher/commands/commands.h"
#include "launcher/doctor/doctor.h"
#include "launcher/doctor/probe_command.h"
#include "launcher/nodes/relay.h"
#include "launcher/process/child.h"

namespace paceline {
namespace {

int paceline_main(int argc, char** argv) {
  std::vector<std::string> words;
  CommandLine flags(
      "paceline",
      "paceline COMMAND [OPTIONS], where COMMAND takes --help and is one of\n"
      "  launch          start a scheduler, servers and workers\n"
      "  run             the same in torchrun's place, run once on each node\n"
      "  doctor          check and measure the hosts before a job\n"
      "  status          show a running job's members, step and speed\n"
      "  plan            model a job's speed with 1 to 256 workers\n"
      "  report          rebuild a run's report.html, or draw the scaling curve of several\n"
      "  pack            turn images into RecordIO\n"
      "  selftest        check this host's devices\n"
      "  bench scaling   measure efficiency against the number of workers\n"
      "  bench exchange  time the exchange and update of a network's keys\n");
  flags.command(words);
  if (!flags.parse(argc, argv)) return 0;
  if (words.empty()) fail<UsageError>("name a command, such as launch. See paceline --help.");
  const std::string& command = words.front();
  const std::vector<std::string> rest(words.begin() + 1, words.end());
  if (command == "launch") return launch_command(rest);
  if (command == "run") return run_command(rest);
  if (command == "relay") return relay_command(rest);
  if (command == "daemons") return daemons_command(rest);
  if (command == "agent") return agent_command(rest);
  if (command == "doctor") return doctor_command(rest);
  if (command == "probe") return probe_command();
  if (command == "status") return status_command(rest);
  if (command == "bench") return bench_command(rest);
  if (command == "pack" || command == "plan" || command == "report" || command == "selftest")
    exec_program("paceline-" + command, rest);
  fail<UsageError>("unknown command '{}'. See paceline --help.", command);
}

}  // namespace
}  // namespace paceline

int main(int argc, char** argv) {
  return paceline::run_program([&] { return paceline::paceline_main(argc, argv); });
}
