#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "tests/jobs/runs.h"

namespace paceline::test {

// A scheduler and its servers on loopback, started by hand so that each member is ours to signal.
struct HandJob {
  using Variables = std::map<std::string, std::string>;

  // `options` are the scheduler's. All members get `given`.
  explicit HandJob(const std::string& options, int server_count = 1, Variables given = {})
      : variables(with_address(std::move(given))),
        scheduler(command_of("paceline-scheduler", options,
                             {"-s", std::to_string(server_count), "--out", folder / "run"}),
                  variables) {
    while (std::ssize(servers) < server_count) {
      servers.emplace_back(
          Words{program("paceline-server"), "--port", server_ports.emplace_back().number()},
          variables);
    }
  }

  Process& add(const Words& command, std::optional<int> rank = std::nullopt) {
    Variables own = variables;
    if (rank) own["PACELINE_RANK"] = std::to_string(*rank);
    return workers.emplace_back(command, own);
  }

  Run finish() { return {scheduler.finish(), folder / "run"}; }

  TempDir folder;
  ReservedPort port;
  std::deque<ReservedPort> server_ports;
  Variables variables;
  Process scheduler;
  std::deque<Process> servers;
  std::deque<Process> workers;

 private:
  Variables with_address(Variables given) const {
    given.insert({{"DMLC_PS_ROOT_URI", "127.0.0.1"}, {"DMLC_PS_ROOT_PORT", port.number()}});
    return given;
  }
};

}  // namespace paceline::test
