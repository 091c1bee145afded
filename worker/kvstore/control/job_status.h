#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <utility>

#include "proto/control.pb.h"
#include "worker/kvstore/control/step_gate.h"

namespace paceline {

// What a store has been told by the scheduler, and whether the job still runs. Any thread may call.
class JobStatus {
 public:
  // Takes any order, and returns what to answer.
  std::optional<wire::ToScheduler> on_order(const wire::ToMember& order);

  // Only the first failure counts. Returns whether this was it, in a job that had not ended.
  bool record_failure(std::exception_ptr failure);

  // Throws the failure, or Error if this worker has left.
  void require_running() const;

  // The scheduler's next answer of that kind. Throws as above.
  wire::ToMember await_answer(wire::ToMember::BodyCase kind);
  bool has_answer(wire::ToMember::BodyCase kind) const;

  // False if the worker must regroup first. Waits while the scheduler settles that. Throws as
  // above.
  bool begin_step(std::uint64_t step);

  // Until the scheduler has all of that checkpoint. Throws as above.
  void await_gathered(std::uint64_t checkpoint);

  bool has_gathered(std::uint64_t checkpoint) const;

  // Until the scheduler has made room for so many bytes of this worker's part, also after a
  // failure. Returns false if it wants no more of that checkpoint.
  bool await_written(std::uint64_t checkpoint, std::uint64_t bytes);
  bool has_written(std::uint64_t checkpoint, std::uint64_t bytes) const;

  // Returns the failure, if any, once the scheduler has said its last word or is lost.
  std::exception_ptr await_stop();

  bool stop_is_due() const;  // at the next regroup
  bool stopped() const;
  std::exception_ptr failure() const;

 private:
  void throw_unless_running() const;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<wire::ToMember> answers_;
  std::exception_ptr failure_;
  StepGate gate_;
  std::uint64_t gathered_ = 0;
  std::pair<std::uint64_t, std::uint64_t> written_;  // a checkpoint, and bytes of it
  bool entered_ = false;
  bool stop_is_due_ = false;
  bool stopped_ = false;
};

}  // namespace paceline
