#include "python/native/process_exit.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>

#include "common/base/error.h"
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

// Returns the status to exit with. `told`: the script has shown why the job failed.
int leave_job(const std::shared_ptr<KVStore>& store, int status, const std::string& cause,
              bool told) {
  if (status != 0) {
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

void on_process_exit(int status, void* /*argument*/) {
  const int given = status & 0xff;
  int wanted = given;
  std::function<int()> leave;
  with_state([&](ExitState& state) {
    wanted = state.status.value_or(given);
    if (!state.store || std::exchange(state.closed, true)) return;
    leave = std::bind_front(leave_job, state.store, wanted, state.cause, state.aborted.has_value());
  });
  if (leave) wanted = leave();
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

void note_closed() {
  with_state([](ExitState& state) { state.closed = true; });
}

void abort_job(const std::string& cause) {
  std::shared_ptr<KVStore> store;
  with_state([&](ExitState& state) {
    if (!state.aborted) state.aborted = cause;
    store = state.store;
  });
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
