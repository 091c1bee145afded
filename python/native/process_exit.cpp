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

// Null in a forked child. Never destroyed, as the script's daemon threads may use the store to the
// last.
ExitState* exit_state() {
  static auto& state = *new ExitState;
  pid_t first = 0;
  return state.process.compare_exchange_strong(first, ::getpid()) || first == ::getpid() ? &state
                                                                                         : nullptr;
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
  ExitState* state = exit_state();
  if (state == nullptr) return;
  std::unique_lock lock(state->mutex);
  const int given = status & 0xff;
  int wanted = state->status.value_or(given);
  if (state->store && !std::exchange(state->closed, true)) {
    const std::shared_ptr<KVStore> store = state->store;
    const std::string cause = state->cause;
    const bool told = state->aborted.has_value();
    lock.unlock();
    wanted = leave_job(store, wanted, cause, told);
  }
  if (wanted == given) return;
  std::fflush(nullptr);
  std::_Exit(wanted);
}

}  // namespace

void close_at_exit(const std::shared_ptr<KVStore>& store) {
  ExitState* state = exit_state();
  if (state == nullptr) return;
  std::unique_lock lock(state->mutex);
  state->store = store;
  const std::optional<std::string> aborted = state->aborted;
  lock.unlock();
  if (aborted) store->abort(*aborted);
}

void note_closed() {
  ExitState* state = exit_state();
  if (state == nullptr) return;
  const std::lock_guard lock(state->mutex);
  state->closed = true;
}

void abort_job(const std::string& cause) {
  ExitState* state = exit_state();
  if (state == nullptr) return;
  std::unique_lock lock(state->mutex);
  if (!state->aborted) state->aborted = cause;
  const std::shared_ptr<KVStore> store = state->store;
  lock.unlock();
  if (store) await(start([=] { store->abort(cause); }), kAbortTimeout);
}

void note_exiting(const std::string& cause) {
  ExitState* state = exit_state();
  if (state == nullptr) return;
  const std::lock_guard lock(state->mutex);
  state->cause = cause;
  // As late as possible, so that it runs before the clean-up of CUDA and of other libraries.
  ::on_exit(on_process_exit, nullptr);
}

void set_exit_status(int status) {
  ExitState* state = exit_state();
  if (state == nullptr) return;
  const std::lock_guard lock(state->mutex);
  state->status = status;
}

}  // namespace paceline::python
