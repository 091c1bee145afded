#pragma once

#include <string>

#include "common/base/file_descriptor.h"
#include "common/program/checkpoint_options.h"
#include "scheduler/job/job_config.h"
#include "scheduler/record/recorder.h"

namespace paceline {

// Runs one Job over sockets. Throws if it fails, after writing the summary.
//
// A first SIGINT, SIGTERM or SIGHUP stops the job after a last checkpoint, and a second at once. A
// launcher has signals of its own, which never count as a second: SIGUSR2 stops the job as a first
// SIGTERM does, SIGQUIT ends it at once, and SIGUSR1 says that every worker process has exited.
void run_scheduler(FileDescriptor listener, const std::string& secret, const JobConfig& job,
                   const RecorderConfig& recorder, const CheckpointOptions& checkpoints = {});

}  // namespace paceline
