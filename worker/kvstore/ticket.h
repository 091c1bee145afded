#pragma once

#include <chrono>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "worker/device/device.h"
#include "worker/kvstore/accounts.h"
#include "worker/kvstore/whole_step.h"

namespace paceline {

using DeviceEvents = std::multimap<const Device*, std::unique_ptr<Event>>;

// Stands for a push or a pull under way. Until it is done, the values given must stay alive and
// unchanged, and the outputs alive and untouched. It may be copied or dropped.
class Ticket {
 public:
  // Done already.
  Ticket() = default;
  // `queued` gives the events after a call's work on devices, which expire once the call is done.
  using Queued = std::shared_future<std::weak_ptr<const DeviceEvents>>;
  explicit Ticket(std::shared_future<bool> future, std::shared_ptr<const CallTimes> times = {},
                  Queued queued = {}, std::optional<WholeStep> step = std::nullopt)
      : future_(std::move(future)),
        times_(std::move(times)),
        queued_(std::move(queued)),
        step_(std::move(step)) {}

  // Returns once the outputs hold the new values. Throws Error if the job has failed; the store has
  // then let go of the caller's own memory.
  void wait() const { overflowed(); }

  // Waits, and tells whether the push's whole step was skipped, as under Optimizer::skips_overflow.
  // In sync mode all workers get the same answer.
  bool overflowed() const {
    demand(true);
    if (times_ && !done()) {
      const auto waiting = times_->wait();
      times_->activity().await([this](Seconds timeout) { return done(timeout); });
    }
    return future_.valid() && future_.get();
  }

  // As `done`, but the time is entered in the accounts as a wait.
  bool wait_for(std::chrono::duration<double> timeout) const {
    demand(true);
    if (!times_) return done(timeout);
    const auto waiting = times_->wait();
    return done(timeout);
  }

  // Whether `wait` would return or throw within `timeout`.
  bool done(std::chrono::duration<double> timeout = {}) const {
    demand(false);
    return has_ended(timeout);
  }

  // The same, but it never commits the store's own step; see WholeStep.
  bool has_ended(std::chrono::duration<double> timeout = {}) const {
    return !future_.valid() || future_.wait_for(timeout) == std::future_status::ready;
  }

  // Whether all of the call's keys live on a device.
  bool stays_on_devices() const { return queued_.valid(); }

  // Makes later work on `stream`, which is of `device`, see the new outputs on that device. If the
  // call stays on devices, the host waits only until the store has queued its work. Otherwise it is
  // `wait`.
  void order(const Device& device, Stream& stream) const {
    if (!stays_on_devices()) return wait();
    demand(true);
    const std::shared_ptr<const DeviceEvents> events = queued_.get().lock();
    if (!events) return wait();
    for (auto [own, end] = events->equal_range(&device); own != end; ++own)
      stream.wait(*own->second);
  }

 private:
  void demand(bool waits) const {
    if (step_) step_->demand(waits);
  }

  std::shared_future<bool> future_;
  std::shared_ptr<const CallTimes> times_;
  Queued queued_;
  std::optional<WholeStep> step_;  // whose commit the call needs
};

}  // namespace paceline
