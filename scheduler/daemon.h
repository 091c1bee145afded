#pragma once

#include <string>

#include "common/base/file_descriptor.h"
#include "common/program/checkpoint_options.h"
#include "scheduler/job/job_config.h"
#include "scheduler/record/recorder.h"

namespace paceline {

// Runs one Job over sockets. Throws if it fails, after writing the summary.
//
// A first SIGINT, SIGTERM, SIGHUP or SIGUSR1 stops the job as Job::request_stop does, within
// --stop-timeout, and a second at once. A launcher's news of a signal never counts as a second, and
// its SIGQUIT ends the job at once.
void run_scheduler(FileDescriptor listener, const std::string& secret, const JobConfig& job,
                   const RecorderConfig& recorder, const CheckpointOptions& checkpoints = {});

}  // namespace paceline
