#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <utility>

#include "worker/kvstore/accounts.h"

namespace paceline {

// Stands for a push or a pull under way. Until it is done, the values given must stay alive and
// unchanged, and the outputs alive and untouched. It may be copied or dropped.
class Ticket {
 public:
  // Done already.
  Ticket() = default;
  explicit Ticket(std::shared_future<bool> future, std::shared_ptr<const CallTimes> times = {})
      : future_(std::move(future)), times_(std::move(times)) {}

  // Returns once the outputs hold the new values. Throws Error if the job has failed; the store has
  // then let go of the caller's own memory.
  void wait() const { overflowed(); }

  // Waits, and tells whether values of any worker were left out under Optimizer::skips_overflow. In
  // sync mode all workers get the same answer.
  bool overflowed() const {
    if (times_ && !done()) {
      const auto waiting = times_->wait();
      future_.wait();
    }
    return future_.valid() && future_.get();
  }

  // As `done`, but the time is entered in the accounts as a wait.
  bool wait_for(std::chrono::duration<double> patience) const {
    if (!times_) return done(patience);
    const auto waiting = times_->wait();
    return done(patience);
  }

  // Whether `wait` would return or throw within `patience`.
  bool done(std::chrono::duration<double> patience = {}) const {
    return !future_.valid() || future_.wait_for(patience) == std::future_status::ready;
  }

 private:
  std::shared_future<bool> future_;
  std::shared_ptr<const CallTimes> times_;
};

}  // namespace paceline
