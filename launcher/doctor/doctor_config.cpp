#include "launcher/doctor/doctor_config.h"

#include <filesystem>

#include "common/base/error.h"
#include "launcher/plan/launch_flags.h"

namespace paceline {

std::string DoctorConfig::value_of(const std::string& flag) const {
  if (job.command.empty() || std::filesystem::path(job.command[0]).filename() != "paceline-worker")
    return "";
  std::string value;
  for (std::size_t at = 1; at < job.command.size(); ++at) {
    const std::string& word = job.command[at];
    if (word == flag && at + 1 < job.command.size()) value = job.command[at + 1];
    if (word.starts_with(flag + "=")) value = word.substr(flag.size() + 1);
  }
  return value;
}

std::optional<DoctorConfig> parse_doctor_flags(const std::vector<std::string>& arguments) {
  DoctorConfig config;
  std::string training;
  std::string validation;
  CommandLine flags(
      "paceline doctor",
      "paceline doctor [OPTIONS] [COMMAND...]\nChecks and measures the hosts before a "
      "job. Put doctor in place of launch in the job's command line, or give only -H.");
  flags.number("--seconds", config.seconds, {0.05, 600}, "for each measurement (1)");
  flags.toggle("--json", config.as_json, "print one JSON object");
  flags.path("--data-train", training, "short for the command paceline-worker --data-train ...");
  flags.path("--data-val", validation, "likewise");
  flags.section("As for launch");
  const std::optional<LaunchConfig> job = parse_job_flags(flags, arguments);
  if (!job) return std::nullopt;
  config.job = *job;
  if (job->joins() || job->dry_run)
    fail<UsageError>("--join and --dry-run are for paceline launch");
  if (!validation.empty() && training.empty()) fail<UsageError>("--data-val needs --data-train");
  if (training.empty()) return config;
  if (!job->command.empty()) fail<UsageError>("give --data-train to the command, after its name");
  config.job.command = {"paceline-worker", "--data-train=" + training};
  if (!validation.empty()) config.job.command.push_back("--data-val=" + validation);
  return config;
}

}  // namespace paceline
