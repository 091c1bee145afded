#include "worker/kvstore/control/job_status.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/link/scheduler_link.h"

namespace paceline {

std::optional<wire::ToScheduler> JobStatus::on_order(const wire::ToMember& order) {
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
  stop_is_due_ = stop_is_due_ || order.regroup().to_stop() || order.terms().stop();
  entered_ = entered_ || order.has_terms() || (order.has_welcome() && !order.welcome().joining());
  if (order.terms().joined()) gathered_ = order.terms().checkpoints_taken();
  if (order.checkpoint().gathered()) gathered_ = std::max(gathered_, order.checkpoint().number());
  if (const wire::CheckpointPart& part = order.checkpoint(); part.written() > 0)
    written_ = {part.number(), part.written()};
  if (!order.has_stop()) {
    if (order.checkpoint().has_piece() ||
        (!order.has_hold() && !order.has_regroup() && !order.has_checkpoint())) {
      answers_.push_back(order);
    }
    return gate_.on_order(order);
  }
  stopped_ = true;
  try {
    throw_if_failed(order.stop());
  } catch (const Error&) {
    if (!failure_) failure_ = std::current_exception();
  }
  return std::nullopt;
}

bool JobStatus::record_failure(std::exception_ptr failure) {
  const std::lock_guard lock(mutex_);
  if (failure_ || stopped_) return false;
  failure_ = std::move(failure);
  changed_.notify_all();
  return true;
}

void JobStatus::throw_unless_running() const {
  if (failure_) std::rethrow_exception(failure_);
  if (stopped_ && !entered_) fail<JobOver>("The job was done before this worker could join it.");
  if (stopped_) fail("the store is closed");
}

void JobStatus::require_running() const {
  const std::lock_guard lock(mutex_);
  throw_unless_running();
}

wire::ToMember JobStatus::await_answer(wire::ToMember::BodyCase kind) {
  std::unique_lock lock(mutex_);
  const auto find = [&] { return std::ranges::find(answers_, kind, &wire::ToMember::body_case); };
  changed_.wait(lock, [&] { return failure_ || stopped_ || find() != answers_.end(); });
  throw_unless_running();
  const auto found = find();
  wire::ToMember answer = std::move(*found);
  answers_.erase(found);
  return answer;
}

bool JobStatus::has_answer(wire::ToMember::BodyCase kind) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::find(answers_, kind, &wire::ToMember::body_case) != answers_.end();
}

bool JobStatus::begin_step(std::uint64_t step) {
  for (std::unique_lock lock(mutex_);; changed_.wait(lock)) {
    throw_unless_running();
    const StepGate::Decision decision = gate_.try_begin(step);
    if (decision != StepGate::Decision::kWait) return decision == StepGate::Decision::kBegin;
  }
}

void JobStatus::await_gathered(std::uint64_t checkpoint) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || stopped_ || gathered_ >= checkpoint; });
  throw_unless_running();
}

bool JobStatus::has_gathered(std::uint64_t checkpoint) const {
  const std::lock_guard lock(mutex_);
  return gathered_ >= checkpoint;
}

bool JobStatus::await_written(std::uint64_t checkpoint, std::uint64_t bytes) {
  std::unique_lock lock(mutex_);
  const auto over = [&] { return stopped_ || gathered_ >= checkpoint; };
  changed_.wait(lock, [&] { return over() || written_ >= std::pair(checkpoint, bytes); });
  return !over();
}

bool JobStatus::has_written(std::uint64_t checkpoint, std::uint64_t bytes) const {
  const std::lock_guard lock(mutex_);
  return written_ >= std::pair(checkpoint, bytes);
}

bool JobStatus::stop_is_due() const {
  const std::lock_guard lock(mutex_);
  return stop_is_due_;
}

std::exception_ptr JobStatus::await_stop() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return stopped_; });
  return failure_;
}

bool JobStatus::stopped() const {
  const std::lock_guard lock(mutex_);
  return stopped_;
}

std::exception_ptr JobStatus::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

}  // namespace paceline
