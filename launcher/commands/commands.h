#pragma once
// The commands of `paceline`. Each returns its exit status, and throws Error if it cannot start.

#include <string>
#include <vector>

#include "launcher/plan/job_plan.h"
#include "launcher/supervise/failure_analysis.h"

namespace paceline {

// `paceline launch`.
int launch_command(const std::vector<std::string>& arguments);

// The same, after its flags: runs the job, and prints the cause of a failure.
JobResult launch(const LaunchConfig& config);

// `paceline run`, in torchrun's place. Node 0 launches the job, and each other node lends it an
// agent.
int run_command(const std::vector<std::string>& arguments);

// `paceline daemons`, which the first worker of each host starts in a job that has no launcher. It
// writes the scheduler's address and the run directory, or an error, to standard output as JSON.
int daemons_command(const std::vector<std::string>& arguments);

// `paceline launch --join`. Adds workers to a running job, again after each of its restarts, until
// they have ended. A signal takes them away, and the job goes on.
int join_job(LaunchConfig config);

// `paceline launch --dry-run`. Prints the placement, and the commands that would run, without the
// secret. No host is contacted.
int dry_run(const JobPlan& plan);

// `paceline status`: a running job's members, step and speed, from its run directory or from its
// scheduler.
int status_command(const std::vector<std::string>& arguments);

// `paceline bench`. Runs a benchmark's program as the workers of a job that leaves no files.
int bench_command(const std::vector<std::string>& arguments);

}  // namespace paceline
