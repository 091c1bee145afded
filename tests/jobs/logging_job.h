#pragma once

#include <fmt/core.h>

#include <fstream>
#include <thread>

#include "common/base/json.h"
#include "tests/jobs/hand_job.h"
#include "tests/support/catch.h"

namespace paceline::test {

// A line of --log-samples.
struct LoggedStep {
  std::uint64_t step = 0;
  std::vector<std::uint64_t> ids;
  std::vector<std::uint32_t> checksums;
};

inline std::vector<LoggedStep> read_log(const std::filesystem::path& path) {
  std::vector<LoggedStep> steps;
  std::ifstream lines(path);
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    const Json record = Json::parse(line);
    steps.push_back({record.at("step"), record.at("ids"), record.at("crc32")});
  }
  return steps;
}

// Runs::train, going on from `resume` unless that is empty.
inline Run train(Runs& runs, const std::string& job, const std::filesystem::path& data,
                 const Words& flags, const std::filesystem::path& resume) {
  Words command = runs.train_command(job, data, flags);
  if (!resume.empty()) command.insert(std::ranges::find(command, "--out"), {"--resume", resume});
  Run run = runs.collect(Process(command).finish());
  if (run.status != 0) throw std::runtime_error(run.output);
  return run;
}

// Its workers each log their samples to a file of their own.
struct LoggingJob : HandJob {
  LoggingJob(const std::string& options, Words flags, int server_count = 1)
      : HandJob(options, server_count), worker_flags(std::move(flags)) {}

  void add_worker(const std::string& own_flags = "") {
    Words command = command_of("paceline-worker", own_flags + " --compute-threads 1 --log-samples",
                               {log(workers.size())});
    command.insert(command.end(), worker_flags.begin(), worker_flags.end());
    add(command);
  }

  std::filesystem::path log(std::size_t worker) const {
    return folder / fmt::format("{}.samples", worker);
  }

  // Until that worker has taken so many more steps.
  void await_steps(std::size_t worker, std::size_t more) {
    const std::size_t wanted = read_log(log(worker)).size() + more;
    for (const Time end = Clock::now() + Seconds(100); read_log(log(worker)).size() < wanted;) {
      if (scheduler.poll() || Clock::now() > end)
        FAIL("no more steps came: " << scheduler.output());
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }

  Words worker_flags;
};

}  // namespace paceline::test
