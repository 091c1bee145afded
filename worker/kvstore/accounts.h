#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "common/base/clock.h"
#include "worker/input_usage.h"
#include "worker/kvstore/activity.h"

namespace paceline {

namespace wire {
class Account;
}

// What a worker can wait for.
enum class Wait : std::uint8_t { kInput, kCopies, kExchange, kPeers, kCheckpoint };

class CallTimes;

// Where one worker's time goes. The store enters its own waits, so any program gets a verdict; a
// program that also enters the waits for its input gets a fuller one. The rest of a step counts as
// computing. Its memory is bounded, and any thread may call.
class Accounts : public std::enable_shared_from_this<Accounts> {
 public:
  // A wait of the calling thread, until it is destroyed. It must not outlive the accounts.
  class [[nodiscard]] Waiting {
   public:
    Waiting(Accounts& accounts, Wait cause, const CallTimes* call)
        : accounts_(&accounts), cause_(cause), call_(call) {}
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() { accounts_->enter(cause_, begin_, call_); }

   private:
    Accounts* accounts_;
    Wait cause_;
    const CallTimes* call_;
    Time begin_ = Clock::now();
  };

  // Only for make_shared.
  Accounts();
  ~Accounts();

  Waiting wait(Wait cause) { return {*this, cause, nullptr}; }

  Activity& activity() { return activity_; }

  // For devices that run behind the host. Queue the result with Stream::then before a wait: until
  // it has run, the devices are at work and the wait costs nothing.
  std::function<void(const std::string&)> device_work();

  void add(const InputUsage& usage);

  // For a program that reports a step some time after it ended: the next report is of one that
  // ended at `when`.
  void step_ended(Time when);

  // All the waits for that cause that have ended so far.
  Seconds waited(Wait cause) const;

  // The rest is for the store.

  void begin(int workers, int servers, bool trace);

  // For a program that reports no steps, one ends whenever it comes back to its first key.
  std::shared_ptr<CallTimes> begin_call(std::uint32_t first_key, bool pushes);

  // Waits from before the step's `duration`, as in validation, are dropped.
  void end_step(std::uint64_t step, std::uint64_t samples, Seconds duration,
                Time now = Clock::now());

  // Enters a wait that ends now. That for `call` is split by the stages that it went through; one
  // for the exchange with no call follows the call that ended last, if that was within it.
  void enter(Wait cause, Time begin, const CallTimes* call, Time now = Clock::now());

  // Whether it is time to take the account and send it. It takes no lock.
  bool due() const { return due_; }
  wire::Account take();

 private:
  friend class CallTimes;
  struct State;

  void end_call(const CallTimes& call, Time now);

  Activity activity_;
  std::atomic<bool> due_ = false;
  std::unique_ptr<State> state_;
};

// When one push or pull reached each of its stages. A stage that it has not is skipped.
class CallTimes {
 public:
  CallTimes(std::shared_ptr<Accounts> accounts, std::uint32_t first_key)
      : accounts_(std::move(accounts)), first_key_(first_key) {}

  void begun(Time now = Clock::now()) { begun_ = now; }  // earlier calls on its keys are over
  void sent(Time now = Clock::now()) { sent_ = now; }    // gathered, and given to the exchange
  void answered(Time now = Clock::now()) { answered_ = now; }
  void done(Time now = Clock::now()) { accounts_->end_call(*this, now); }

  Accounts::Waiting wait() const { return {*accounts_, Wait::kExchange, this}; }
  Activity& activity() const { return accounts_->activity(); }

 private:
  friend class Accounts;

  std::shared_ptr<Accounts> accounts_;
  std::uint32_t first_key_;
  std::atomic<Time> begun_ = Time::max();
  std::atomic<Time> sent_ = Time::max();
  std::atomic<Time> answered_ = Time::max();
};

}  // namespace paceline
