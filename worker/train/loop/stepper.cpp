#include "worker/train/loop/stepper.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/error.h"
#include "common/files/host_resources.h"
#include "worker/kvstore/accounts.h"

namespace paceline {

Stepper::Stepper(const Flags& flags, const Settings& settings, BatchAssigner& assigner, Feed* feed,
                 Model& model, KVStore& store, Balancing* balancing)
    : flags_(&flags),
      settings_(&settings),
      feed_(feed),
      model_(&model),
      store_(&store),
      balancing_(balancing),
      queue_(assigner, feed, settings.most_batch),
      log_(flags.log_samples, store.rank(), settings.network.input.size()) {}

bool Stepper::run(std::uint64_t epoch, const Hooks& hooks) {
  if (balancing_ != nullptr) balancing_->start();
  while (true) {
    const PlannedPass* next = queue_.peek();
    if (next == nullptr || next->batch.epoch != epoch) {
      if (!open_) return true;
      // A worker that holds no lease may get one that it was refused before.
      drain();
      continue;
    }
    const PlannedPass pass = *next;
    SampleLog::Samples samples;
    upload(pass.role.first ? samples : open_->samples);
    if (!model_->runs_ahead()) collect_pass();
    if (pass.role.first && !begin_step(pass.batch)) {
      drain();
      return false;
    }
    model_->forward(pass.role);
    collect_pass();
    running_ = pass;
    if (pass.role.first) {
      report_step();
      open_ = {.report = begin_report(pass.batch),
               .samples = std::move(samples),
               .loss_scale = model_->loss_scale()};
      hooks.before_push(pass.batch.step);
    }
    model_->backward(pass.batch.step, open_->report.learning_rate);
    if (pass.role.last) hooks.after_push(pass.batch.step);
  }
}

// Under a bound on staleness, weights are read only once the batch may start.
bool Stepper::begin_step(const GlobalBatch& batch) {
  if (flags_->max_staleness) drain();
  if (!store_->begin_step(batch.step)) return false;
  if (flags_->max_staleness) model_->refresh(batch.step, begin_report(batch).learning_rate);
  reached_ = batch.step + 1;
  return true;
}

void Stepper::upload(SampleLog::Samples& samples) {
  Accounts& accounts = store_->accounts();
  std::optional<Accounts::Waiting> waiting(std::in_place, accounts, Wait::kInput, nullptr);
  std::optional<Activity::Doing> doing(std::in_place, accounts.activity(), "waiting for input");
  queue_.take([&](const BatchView& batch) {
    doing.reset();
    waiting.reset();
    log_.note(batch, samples);
    const Accounts::Waiting copying = accounts.wait(Wait::kCopies);
    model_->upload(batch);
  });
  accounts.add(feed_->take_usage());
}

void Stepper::collect_pass() {
  if (!running_) return;
  open_->score += model_->finish();
  if (!std::exchange(running_, std::nullopt)->role.last) return;
  const Time now = Clock::now();
  store_->accounts().step_ended(now);
  StepReport& report = open_->report;
  if (balancing_ != nullptr) balancing_->end_step(report.step);
  report.duration = now - std::exchange(last_step_end_, now);
  report.samples = open_->score.samples;
  report.metrics = metrics_of(open_->score, *flags_);
  if (settings_->loss_scale) {
    report.metrics.push_back(
        {"loss-scale", open_->loss_scale * static_cast<double>(report.samples)});
  }
}

void Stepper::report_step() {
  if (!open_) return;
  // Mostly its gradients have ended the job by now, but under a loss scale they are only skipped.
  if (!std::isfinite(open_->score.loss)) {
    store_->withdraw_marks("training has diverged");
    fail(
        "the loss of step {} is a NaN or an infinity, so training has diverged.\n  Lower --lr, or "
        "use --dtype bfloat16 or float32.",
        open_->report.step);
  }
  if (const std::optional<double> norm = model_->gradient_norm()) {
    StepReport& report = open_->report;
    report.metrics.push_back({"grad-norm", *norm * static_cast<double>(report.samples)});
  }
  open_->report.resident_bytes = resident_bytes();
  log_.write(open_->report.step, open_->report.epoch, open_->samples);
  store_->report(open_->report);
  open_.reset();
}

void Stepper::drain() {
  collect_pass();
  model_->wait_for_exchange();
  report_step();
}

StepReport Stepper::begin_report(const GlobalBatch& batch) const {
  const StepPlan& plan = settings_->plan;
  const Schedule& schedule = settings_->schedule;
  const double begin = plan.progress(batch.epoch, batch.used_before);
  const double end = plan.progress(batch.epoch, batch.used_before + size_of(batch.positions));
  double before = plan.progress(batch.epoch, std::max(batch.used_before, plan.batch) - plan.batch);
  if (batch.used_before == 0 && batch.epoch > 0) {
    before = plan.progress(batch.epoch - 1, (plan.steps_per_epoch() - 1) * plan.batch);
  }
  return {.step = batch.step,
          .epoch = batch.epoch,
          .learning_rate = schedule.rate(begin, end),
          .rate_dropped = schedule.drops(begin) > schedule.drops(before)};
}

}  // namespace paceline
