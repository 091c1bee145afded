#include <fmt/core.h>

#include "common/base/error.h"
#include "common/program/console.h"
#include "common/program/program.h"
#include "common/run/checkpoint_folder.h"
#include "common/run/run_directory.h"
#include "launcher/commands/commands.h"
#include "launcher/plan/launch_flags.h"
#include "launcher/remote/launchers.h"
#include "launcher/supervise/supervisor.h"

namespace paceline {
namespace {

// For a job that has failed for good: the scheduler cannot tell whether a restart follows.
void say_how_to_continue(const LaunchConfig& config, const std::filesystem::path& directory) {
  try {
    const std::optional<std::uint64_t> step = CheckpointFolder(directory).newest_step();
    if (!step) return;
    const std::string way = config.checkpoints.resume == kResumeAuto
                                ? "run the same command again"
                                : "pass --resume " + directory.string();
    print_to_log(fmt::format("To continue from step {}, {}", *step, way));
  } catch (const Error& error) {
    warn(error.what());
  }
}

}  // namespace

JobResult launch(const LaunchConfig& config) {
  if (config.joins()) return {join_job(config)};
  const JobPlan plan = plan_job(config, find_hosts(config));
  if (config.dry_run) return {dry_run(plan)};
  RunClaim claim(config.out, config.overwrite, config.checkpoints.resume);
  JobResult cause = supervise(plan, claim.path());
  if (cause.status == 0) return cause;
  if (claim.undo_false_start()) {
    print_error(cause.message);
    return cause;
  }
  if (cause.status != kExitUsage && cause.status != kExitCannotResume)
    say_how_to_continue(config, claim.path());
  print_error(cause.message);
  // The report must agree with the summary. That of a long run takes a while, for which whoever has
  // interrupted us may not wait.
  const bool interrupted = cause.status > kExitSignalBase && !cause.transient;
  try {
    output_of(
        {find_program("paceline-report"), {"--quiet", std::filesystem::absolute(claim.path())}},
        Seconds(interrupted ? 3 : 30));
  } catch (const Error&) {
    // The cause of the failure matters more, and `paceline report` can be run again.
  }
  return cause;
}

int launch_command(const std::vector<std::string>& arguments) {
  const std::optional<LaunchConfig> config = parse_launch_flags(arguments);
  return config ? launch(*config).status : 0;
}

}  // namespace paceline
