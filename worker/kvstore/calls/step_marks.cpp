#include "worker/kvstore/calls/step_marks.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/checkpoint_part.h"
#include "worker/kvstore/calls/checkpoint_sender.h"

namespace paceline {
namespace {

constexpr std::size_t kLargestMark = std::size_t{1} << 20;  // bytes
// A message for each of such fast steps would slow them. Their shards are small, and keep a copy.
constexpr Seconds kTellingPeriod{0.02};

}  // namespace

void StepMarks::mark(std::uint64_t step, std::string program_state, OwnStates states,
                     Pipeline& pipeline) {
  std::size_t bytes = program_state.size();
  for (const auto& [name, value] : states) {
    check_state_name(name);
    bytes += value.size();
  }
  if (bytes > kLargestMark)
    fail("the states of a marked step have {} bytes; the limit is {}", bytes, kLargestMark);
  if (job_->alone() || !job_->welcome().checkpoints().enabled()) return;
  {
    const std::lock_guard lock(mutex_);
    if (!obstacle_.empty()) return tell_obstacle();
    if (step < step_ || (step == step_ && changed_))
      fail("step {} cannot be marked after step {} has been, and keys have changed", step, *step_);
    const bool repeated = std::exchange(step_, step) == step;
    changed_ = false;
    pending_ = {step, std::move(program_state), std::move(states), repeated};
    waiting_ = true;
  }
  const auto after_tables = [this, step] {
    job_->tables().after_changes([this, step] { announce(step); });
  };
  if (!pipeline.when_idle(after_tables)) after_tables();
}

void StepMarks::settle(Pipeline& pipeline) {
  if (!waiting_) return;
  pipeline.wait_all();
  job_->tables().wait(TableCalls::Which::kChanges);
  announce(std::nullopt);
}

void StepMarks::announce(std::optional<std::uint64_t> step) {
  const std::lock_guard lock(mutex_);
  if (!pending_ || pending_->step != step.value_or(pending_->step)) return;
  Mark mark = *std::exchange(pending_, std::nullopt);
  job_->cluster().mark_step(mark.step);
  waiting_ = false;
  const Time now = Clock::now();
  if (now - told_ < kTellingPeriod && mark.step != last_kept_step(mark.step) && !mark.repeated)
    return;
  told_ = now;
  wire::ToScheduler message;
  wire::StepMark& told = *message.mutable_checkpoint()->mutable_mark();
  told.set_step(mark.step);
  const auto same =
      std::ranges::mismatch(told_state_, mark.program_state).in1 - told_state_.begin();
  told.set_same_bytes(same);
  told.set_program_state(mark.program_state.substr(same));
  told_state_ = std::move(mark.program_state);
  for (auto& [name, value] : mark.states) {
    wire::StepMark::State& state = *told.add_states();
    state.set_name(name);
    state.set_value(std::move(value));
  }
  job_->cluster().tell(std::move(message));
}

void StepMarks::obstruct(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (obstacle_.empty()) obstacle_ = reason.empty() ? "the program has withdrawn it" : reason;
  pending_.reset();
  waiting_ = false;
  if (step_) tell_obstacle();
}

void StepMarks::tell_obstacle() {
  if (std::exchange(obstacle_told_, true)) return;
  wire::ToScheduler message;
  message.mutable_checkpoint()->mutable_mark()->set_obstacle(obstacle_);
  job_->cluster().tell(std::move(message));
}

}  // namespace paceline
