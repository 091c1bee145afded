#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "common/base/task_thread.h"
#include "worker/kvstore/calls/job_connection.h"
#include "worker/kvstore/local/schedule.h"
#include "worker/kvstore/local/shared_weights.h"
#include "worker/kvstore/requests.h"

namespace paceline {

// The keys of tensors that lie in `values`, one after the other.
std::vector<KeyInit> key_inits(std::span<const LocalTensor> tensors, std::span<const float> values);

// Gives a TurnSchedule and its SharedWeights a clock, the servers and a thread for the arithmetic.
// It belongs to the store, since rounds may outlast the LocalSteps that began them. Any thread may
// call.
class OuterCalls final : public OuterListener, public std::enable_shared_from_this<OuterCalls> {
 public:
  // Only for make_shared. `job` and `values` must last until the thread stops.
  OuterCalls(JobConnection& job, std::shared_ptr<TaskThread> thread,
             std::span<const LocalTensor> tensors, std::uint32_t first_key, std::span<float> values,
             const LocalOptions& options);

  bool has_quorum() const { return has_quorum_; }
  const Fragments& fragments() const { return fragments_; }
  std::uint32_t first_key() const { return shared_.keys().first; }
  // For the all-reduce in which workers meet. It outlasts a wait that is given up.
  std::span<std::int64_t> meeting_word() { return {&meeting_word_, 1}; }

  // Runs `action` on the schedule, or on the shared weights, with no other thread at them.
  template <typename Action>
  auto with_schedule(Action action) {
    const std::lock_guard lock(mutex_);
    return action(schedule_);
  }
  template <typename Action>
  auto with_shared(Action action) {
    const std::lock_guard lock(arithmetic_);
    return action(shared_);
  }

  // Codes and sends a trip in the background. A failure there is the job's.
  void send(TurnSchedule::TripPtr trip);
  // Tells the servers of rounds whose grace is over.
  void urge(TurnSchedule::Waiting waiting);

  // Until `ready` holds for the schedule. Calls `meanwhile` now and then. Throws the job's failure.
  void await(const std::function<bool(const TurnSchedule&)>& ready, TurnSchedule::Waiting waiting,
             const std::function<void()>& meanwhile);
  void await_rounds(const std::function<void()>& meanwhile = [] {}) {
    await(&TurnSchedule::all_answered, TurnSchedule::Waiting::kForAll, meanwhile);
  }

  // As Pipeline::describe.
  std::uint64_t describe(wire::Activity& report) const;

  void on_sent(std::uint64_t batch) override;
  void on_answers(std::vector<OuterAnswer> answers) override;
  void on_call(std::uint64_t turn) override;

 private:
  void post(std::function<void()> task);
  void start(std::uint64_t trip, std::vector<Packet<wire::OuterRequest>> requests);
  void take(const OuterAnswer& answer);

  JobConnection* job_;
  std::shared_ptr<TaskThread> thread_;
  const bool has_quorum_;
  const Fragments fragments_;
  std::mutex arithmetic_;  // never held together with the next
  SharedWeights shared_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  TurnSchedule schedule_;
  std::uint64_t answered_rounds_ = 0;  // the digest
  std::atomic<int> waiters_ = 0;
  std::int64_t meeting_word_ = 0;
};

// All that a store has. Any thread may call.
class OuterCallsList {
 public:
  OuterCallsList() = default;
  OuterCallsList(const OuterCallsList&) = delete;
  OuterCallsList& operator=(const OuterCallsList&) = delete;
  ~OuterCallsList() { thread_->stop(); }

  // `job` and `values` must outlive this.
  OuterCalls& add(JobConnection& job, std::span<const LocalTensor> tensors, std::uint32_t first_key,
                  std::span<float> values, const LocalOptions& options);

  // Under a quorum a round may lack workers that have no reason to push, and so is left open unless
  // it `must_end`.
  void await_rounds(bool must_end) const;
  std::uint64_t describe(wire::Activity& report) const;

 private:
  std::vector<std::shared_ptr<OuterCalls>> all() const;

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<OuterCalls>> all_;
  // It starts with the store, or the search for deadlocks would take it for one of the program's.
  std::shared_ptr<TaskThread> thread_ = std::make_shared<TaskThread>();
};

}  // namespace paceline
