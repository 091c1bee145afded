// Jobs whose shares follow the workers' speeds.

#include <fmt/core.h>

#include <csignal>
#include <fstream>
#include <set>

#include "common/base/json.h"
#include "tests/jobs/runs.h"
#include "tests/support/catch.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

constexpr const char* kNewShares = "Shares from step";

// Kills a server once the shares have changed, unless the job is over by then.
Finished finish_without_server(Process& job) {
  while (job.output().find(kNewShares) == std::string::npos) {
    if (const std::optional<Finished> finished = job.poll()) return *finished;
  }
  const auto members = job.members();
  if (members.contains("server 1")) ::kill(members.at("server 1"), SIGKILL);
  return job.finish();
}

bool changes_after_failover(const Run& run) {
  return run.output.find(kNewShares, run.output.find(" is now on ")) != std::string::npos;
}

TEST_CASE("shares that differ and change give the same weights, and use each sample once",
          "[slow]") {
  const bool loses_server = GENERATE(false, true);
  // Each epoch ends with a short batch.
  constexpr int kSamples = 1003;
  constexpr int kEpochs = 4;
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), kSamples);
  const std::string flags = fmt::format(
      "--network mlp --lr 0.01 --batch-size 16 --num-epochs {} --random-mirror 1 ", kEpochs);
  const Run equal = runs.train("-n 3 -s 2", data, words(flags));
  const auto log = runs.folder() / "samples";
  const auto balanced = [&](double delay) {
    std::filesystem::remove(log);
    Words command = words(flags + "--balance 1 --data-train", {data, "--log-samples", log});
    command.insert(command.begin(), PACELINE_BALANCE_PROBE);
    Process job(runs.launch_command(
        fmt::format("-n 3 -s 2 --replicas {:d} --env PROBE_DELAY={}", loses_server, delay),
        command));
    return runs.collect(loses_server ? finish_without_server(job) : job.finish());
  };
  const auto has_changed = [&](const Run& run) {
    return run.count(kNewShares) >= 3 && changes_after_failover(run) == loses_server;
  };
  const Run run = with_enough_time(0.002, balanced, has_changed).first;
  CAPTURE(loses_server, run.output);
  REQUIRE(run.status == 0);
  CHECK(changes_after_failover(run) == loses_server);
  CHECK(run.number("/shares/changes") >= 3);
  CHECK(run.number("/steps") == equal.number("/steps"));
  CHECK(relative_error(run.weights(), equal.weights()) <= 1e-5);

  std::vector<int> uses(kEpochs * kSamples);
  std::set<std::size_t> sizes;
  std::ifstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    const Json step = parse_json(line);
    sizes.insert(step.at("ids").size());
    for (const int id : step.at("ids")) ++uses.at(step.at("epoch").get<int>() * kSamples + id);
  }
  CHECK(std::ranges::count(uses, 1) == std::ssize(uses));
  CHECK(*sizes.begin() < 8);
  CHECK(*sizes.rbegin() > 20);
}

}  // namespace
}  // namespace paceline::test
