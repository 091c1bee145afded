#include "worker/kvstore/staging/step_committer.h"

#include <cmath>
#include <utility>

#include "common/base/error.h"

namespace paceline {

void validate(const CommitOptions& options) {
  if (options.max_norm && !(*options.max_norm > 0)) {
    fail<UsageError>("the limit on a gradient's norm must be above 0, not {}", *options.max_norm);
  }
  if (!std::isfinite(options.unscale) || options.unscale <= 0) {
    fail<UsageError>("gradients cannot be unscaled by a factor of {}", options.unscale);
  }
}

StepCommitter::StepCommitter(const Parts& parts, DeviceLanes& lanes)
    : parts_(parts),
      open_steps_([reach = reach_](const WholeStep::State& state) {
        const std::lock_guard reaching(reach->mutex);
        if (reach->committer == nullptr) return;
        const std::lock_guard lock(*reach->committer->parts_.mutex);
        reach->committer->commit_own(&state);
      }),
      resident_sums_(lanes) {
  reach_->committer = this;
}

void StepCommitter::detach_tickets() {
  const std::lock_guard lock(reach_->mutex);
  reach_->committer = nullptr;
}

std::optional<WholeStep> StepCommitter::admit(const PipelineCallPtr& call,
                                              const std::optional<WholeStep>& named) {
  OpenSteps::Admission admission = open_steps_.admit(call->key_calls, named);
  if (admission.ended) close(*admission.ended, {});
  if (admission.joins) {
    call->step = step_of(admission.step.value());
    call->step->calls.push_back(call);
    call->step->unheld += call->branches;
  }
  return std::move(admission.step);
}

const StepCommitter::StepPtr& StepCommitter::step_of(const WholeStep& handle) {
  StepPtr& step = steps_[&handle.state()];
  if (!step) step = std::make_shared<PendingStep>(PendingStep{handle});
  return step;
}

PendingStep& StepCommitter::close(const WholeStep& handle, const CommitOptions& options) {
  const StepPtr& step = step_of(handle);
  open_steps_.close(step->handle);
  step->handle.state().committed = true;
  step->commit = options;
  if (step->is_ready()) parts_.stages->post(Stages::kAtOnce, [this, step] { decide(step); });
  return *step;
}

Ticket StepCommitter::commit(const WholeStep& step, const CommitOptions& options) {
  open_steps_.claim(step);
  PendingStep& closed = close(step, options);
  return Ticket(closed.skipped.get_future().share(),
                closed.calls.empty() ? nullptr : closed.calls.back()->times);
}

void StepCommitter::commit_own(const WholeStep::State* expected) {
  const std::optional<WholeStep> own = open_steps_.own();
  if (own && (expected == nullptr || expected == &own->state())) close(*own, {});
}

void StepCommitter::discard_open_named_steps() {
  for (const WholeStep& step : std::vector(open_steps_.named())) close(step, {.discards = true});
}

void StepCommitter::prepare_exchange(PipelineCall& call) const {
  for (KeyCall& key_call : call.exchanged_keys()) {
    key_call.buffers.squares = call.step->squares.add(key_call.request, key_call.key->count);
    if (key_call.buffers.residual != nullptr) parts_.residuals->save(*key_call.key);
  }
}

std::vector<Transfer> StepCommitter::hold(PipelineCall::Group& group,
                                          std::vector<Transfer> pushes) {
  group.held = std::move(pushes);
  std::vector<Transfer> transfers;
  transfers.reserve(group.held.size());
  for (const Transfer& push : group.held) transfers.push_back(first_round(push));
  return transfers;
}

void StepCommitter::hold_resident(const PipelineCallPtr& call) {
  for (KeyCall& key_call : call->resident_keys()) {
    KeyRequest& request = key_call.request;
    request.step = request.step.value_or(parts_.resident->pushes(*key_call.key));
    key_call.buffers.squares = call->step->squares.add(request, key_call.key->count);
  }
  parts_.stages->after(resident_sums_.begin(call->resident_keys()), call->priority, [this, call] {
    resident_sums_.end(call->resident_keys());
    const std::lock_guard lock(*parts_.mutex);
    note_held(call->step);
  });
}

void StepCommitter::note_held(const StepPtr& step) {
  --step->unheld;
  if (step->is_ready()) parts_.stages->post(Stages::kAtOnce, [this, step] { decide(step); });
}

void StepCommitter::decide(const StepPtr& step) {
  const StepFate fate = step->squares.decide(step->commit.value());
  const std::lock_guard lock(*parts_.mutex);
  WholeStep::State& state = step->handle.state();
  steps_.erase(&state);
  for (const PipelineCallPtr& call : std::exchange(step->calls, {})) {
    call->step.reset();
    call->skipped = fate.skipped;
    for (std::size_t number = 0; number < call->groups.size(); ++number) call->await_group(number);
    parts_.stages->post(call->priority, [this, call, fate] { release(call, fate); });
  }
  state.norm = fate.norm;
  state.decided = true;
  step->skipped.set_value(fate.skipped);
  parts_.activity->note_move();
}

void StepCommitter::release(const PipelineCallPtr& call, const StepFate& fate) const {
  for (const KeyCall& key_call : call->exchanged_keys()) {
    if (fate.skipped && key_call.buffers.residual != nullptr)
      parts_.residuals->roll_back(*key_call.key);
  }
  std::vector<Transfer> transfers;
  for (PipelineCall::Group& group : call->groups) {
    for (const Transfer& push : group.held) transfers.push_back(second_round(push, fate));
    group.held.clear();
    const std::lock_guard lock(*parts_.mutex);
    group.sent = true;
  }
  if (!transfers.empty()) parts_.sender->start(std::move(transfers));
  if (call->resident_keys().empty()) return;
  for (KeyCall& key_call : call->resident_keys()) {
    KeyRequest& request = key_call.request;
    request.phase = fate.skipped ? Phase::kDiscard : Phase::kApply;
    request.factor = fate.factor_for(request.optimizer);
    if (fate.skipped) request.weight = 0;
  }
  parts_.stages->update_resident(call);
}

void StepCommitter::cancel(const std::exception_ptr& failure) {
  for (const auto& [state, step] : std::exchange(steps_, {})) {
    open_steps_.close(step->handle);
    step->handle.state().committed = true;
    step->calls.clear();
    step->skipped.set_exception(failure);
  }
}

void StepCommitter::drop_calls() {
  for (const auto& [state, step] : steps_) step->calls.clear();
}

}  // namespace paceline
