#include "python/native/process_exit.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <thread>

#include "common/base/error.h"
#include "common/program/job_news.h"
#include "common/program/program.h"
#include "python/native/waiting.h"
#include "worker/kvstore/kvstore.h"

namespace paceline::python {
namespace {

struct ExitState {
  std::atomic<pid_t> process = 0;  // that all of this is about
  std::mutex mutex;
  std::shared_ptr<KVStore> store;
  bool closed = false;
  std::optional<std::string> aborted;
  std::string cause;
  std::optional<int> status;
  pid_t daemons = 0;
};

// Runs `use` under the lock, except in a forked child. The state is never destroyed, as the
// script's daemon threads may use the store to the last.
void with_state(const std::function<void(ExitState&)>& use) {
  static auto& state = *new ExitState;
  pid_t first = 0;
  if (!state.process.compare_exchange_strong(first, ::getpid()) && first != ::getpid()) return;
  const std::lock_guard lock(state.mutex);
  use(state);
}

// As under torchrun. A script's failure may well be its host's, or a download's.
void allow_restart() { tell_launcher({JobNews::Kind::kTransient}); }

// Returns the status to exit with. `told`: the script has shown why the job failed.
int leave_job(const std::shared_ptr<KVStore>& store, int status, const std::string& cause,
              bool told) {
  if (status != 0) {
    if (!told && (status < kExitUsage || status > kExitCannotResume)) allow_restart();
    start([=] {
      store->abort(cause.empty() ? fmt::format("its script exited with status {}", status) : cause);
    }).wait_for(kAbortTimeout);
    return status;
  }
  try {
    store->close();
    return 0;
  } catch (const JobOver&) {
    return 0;
  } catch (const std::exception& error) {
    if (!told) print_error(explain(error));
    return dynamic_cast<const JobStopped*>(&error) != nullptr ? kExitJobStopped : kExitFailure;
  }
}

// Returns the status to exit with. Those of a job that has failed also end by themselves, once we
// have.
int await_daemons(pid_t daemons, int status) {
  const Time end = Clock::now() + kAbortTimeout;
  int theirs = 0;
  for (pid_t ended = 0; ended == 0; ended = ::waitpid(daemons, &theirs, WNOHANG)) {
    if (status != 0 && Clock::now() > end) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return status == 0 && theirs != 0 ? kExitJobStopped : status;
}

void on_process_exit(int status, void* /*argument*/) {
  const int given = status & 0xff;
  const int wanted = leave_before_exit(given);
  if (wanted == given) return;
  std::fflush(nullptr);
  std::_Exit(wanted);
}

}  // namespace

void close_at_exit(const std::shared_ptr<KVStore>& store) {
  std::optional<std::string> aborted;
  with_state([&](ExitState& state) {
    state.store = store;
    aborted = state.aborted;
  });
  if (aborted) store->abort(*aborted);
}

void outlast_daemons(int process) {
  with_state([&](ExitState& state) { state.daemons = process; });
}

int leave_before_exit(int status) {
  std::function<int()> leave;
  pid_t daemons = 0;
  with_state([&](ExitState& state) {
    status = state.status.value_or(status);
    if (state.store) daemons = std::exchange(state.daemons, 0);
    if (!state.store || std::exchange(state.closed, true)) return;
    leave = std::bind_front(leave_job, state.store, status, state.cause, state.aborted.has_value());
  });
  if (leave) status = leave();
  return daemons != 0 ? await_daemons(daemons, status) : status;
}

void note_closed() {
  with_state([](ExitState& state) { state.closed = true; });
}

void abort_job(const std::string& cause) {
  std::shared_ptr<KVStore> store;
  with_state([&](ExitState& state) {
    if (!state.aborted) state.aborted = cause;
    store = state.store;
  });
  allow_restart();
  if (store) await(start([=] { store->abort(cause); }), kAbortTimeout);
}

void note_exiting(const std::string& cause) {
  with_state([&](ExitState& state) {
    state.cause = cause;
    // As late as possible, so that it runs before the clean-up of CUDA and of other libraries.
    ::on_exit(on_process_exit, nullptr);
  });
}

void set_exit_status(int status) {
  with_state([&](ExitState& state) { state.status = status; });
}

}  // namespace paceline::python
