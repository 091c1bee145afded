#pragma once

// How the end of a script ends its part in a job. Python's own exit handlers cannot see the exit
// status, and later ones may still fail, so the store is closed from the C library's. A forked
// child leaves the job alone. Any thread may call, and only `abort_job` needs the GIL.

#include <memory>
#include <string>

#include "common/base/clock.h"

namespace paceline {
class KVStore;
}

namespace paceline::python {

// For the scheduler to hear that we give up. A frozen one would keep us until the timeout.
inline constexpr Seconds kAbortTimeout{5};

// At an exit with status 0 the store is closed, and otherwise it fails the job.
void close_at_exit(const std::shared_ptr<KVStore>& store);

// The exit waits for this child, which runs the job's daemons, and fails if they have. So the run
// directory is complete when the process has gone.
void outlast_daemons(int process);

// For a process that is about to end without the C library's exit handlers. Does what they would,
// and returns the status to exit with.
int leave_before_exit(int status);

// The script has closed it, and has heard how that went.
void note_closed();

// Fails the job now, or as soon as the store has joined.
void abort_job(const std::string& cause);

// The interpreter is shutting down. `cause`, unless empty, explains an exit status other than 0.
void note_exiting(const std::string& cause);

// The process is to end with this status, whatever Python makes of it.
void set_exit_status(int status);

}  // namespace paceline::python
