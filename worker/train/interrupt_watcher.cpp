#include "worker/train/interrupt_watcher.h"

#include <cstdlib>
#include <future>

#include "common/program/checkpoint_options.h"

namespace paceline {
namespace {

// Beyond the time for a last checkpoint, for the scheduler to end the job by itself.
constexpr Seconds kSlack{2};
// For the scheduler to learn that we give up. A frozen one would keep us until the timeout.
constexpr Seconds kAbortTimeout{1};

}  // namespace

InterruptWatcher::~InterruptWatcher() {
  closing_ = true;
  wakeup_.signal();
  thread_.join();
}

void InterruptWatcher::set(KVStore* store) {
  const std::lock_guard lock(mutex_);
  store_ = store;
}

void InterruptWatcher::watch() {
  while (!closing_) {
    wait_readable(Seconds(60), {signals_.fd(), wakeup_.fd()});
    const int signal = signals_.take();
    if (signal == 0) continue;
    const std::lock_guard lock(mutex_);
    const std::string error = store_ != nullptr ? stop(signal) : describe_interruption(signal);
    // The run had just finished.
    if (error.empty()) continue;
    print_error(error);
    std::_Exit(kExitSignalBase + signal);
  }
}

std::string InterruptWatcher::stop(int signal) {
  const Time start = Clock::now();
  const Seconds allowed(store_->stop_timeout());
  // A worker that runs alone writes its files within these calls, and a disk may hang.
  std::promise<std::string> promise;
  std::future<std::string> error = promise.get_future();
  std::thread asker([store = store_, signal, promise = std::move(promise)]() mutable {
    store->request_stop(signal);
    promise.set_value(store->await_end());
  });
  const auto ends_within = [&](Seconds timeout) {
    return error.wait_for(timeout) == std::future_status::ready;
  };

  const Seconds limit = allowed + (store_->num_servers() > 0 ? kSlack : Seconds(0));
  while (!ends_within(Seconds(0.02))) {
    const Seconds waited = Clock::now() - start;
    const bool again = signals_.take() != 0 && waited > kSameSignal;
    if (again || waited > limit) {
      asker.detach();
      std::thread([store = store_, signal] {
        store->abort(describe_interruption(signal));
      }).detach();
      ends_within(kAbortTimeout);
      return describe_interruption(signal);
    }
  }
  asker.join();
  return error.get();
}

}  // namespace paceline
