#include "worker/train/loop/trainer.h"

#include <span>
#include <string>
#include <utility>

#include "common/base/error.h"
#include "worker/train/loop/validation.h"

namespace paceline {
namespace {

BatchAssigner make_assigner(const Settings& settings, const Position& start, KVStore& store,
                            Balancing* balancing) {
  const StepPlan& plan = settings.plan;
  if (balancing != nullptr) return {plan, start, balancing->balancer()};
  if (!settings.leases_steps) return {plan, start};
  return {plan, start, [&store](std::uint64_t limit) { return store.lease_below(limit); },
          store.checkpoints() ? store.checkpoint_steps() : 0};
}

}  // namespace

Trainer::Trainer(const Flags& flags, const Settings& settings, const Feeds& feeds, Model& model,
                 KVStore& store, WeightSharing& sharing, const EpochFiles& files,
                 ProgramState start, Balancing* balancing)
    : flags_(&flags),
      settings_(&settings),
      feeds_(feeds),
      model_(&model),
      store_(&store),
      sharing_(&sharing),
      files_(&files),
      balancing_(balancing),
      state_(std::move(start)),
      assigner_(make_assigner(settings, state_.position, store, balancing)),
      stepper_(flags, settings, assigner_, feeds.training, model, store, balancing) {
  if (flags.paced_rate) feeds_.validation = nullptr;
  // Weights of the workers' own have yet to be settled, as the end of an epoch does.
  const bool unsettled = sharing.keeps_own_weights() && state_.phase == Phase::kTraining;
  if (state_.position.ends_run(settings.plan) && !unsettled) state_.phase = Phase::kValidating;
  model.restore(state_.loss_scale);
  if (!store.resumed() || store.joined_late()) return;
  sharing.restore();
  // The run that ended this epoch may have had no reason to settle. With leases it always has.
  const bool needs_shared = feeds_.validation != nullptr || state_.position.ends_run(settings.plan);
  if (state_.phase == Phase::kValidating && needs_shared && !settings.leases_steps)
    sharing.settle();
}

void Trainer::run() {
  const Activity::Doing doing(store_->activity(), "in a step on its device");
  const StepPlan& plan = settings_->plan;
  if (flags_->max_staleness) store_->set_max_staleness(*flags_->max_staleness);
  if (settings_->leases_steps && !store_->joined_late()) {
    store_->start_leases(state_.position.step, {});
  }
  regroup();
  epoch_start_ = Clock::now();
  stepper_.restart_clock();
  while (!terms_.stop) {
    const Position& position = assigner_.position();
    if (state_.phase == Phase::kTraining) {
      train();
    } else if (state_.phase == Phase::kValidating) {
      validate_epoch();
    } else if (position.ends_run(plan)) {
      if (position.step != state_.saved_step && wants_checkpoint(true)) checkpoint(position);
      return;
    } else {
      if (position.ends_epoch(plan)) assigner_.begin_next_epoch();
      state_.phase = Phase::kTraining;
      epoch_start_ = Clock::now();
      stepper_.restart_clock();
    }
  }
  checkpoint(assigner_.position());
}

void Trainer::regroup() {
  const std::uint64_t step = stepper_.take_reached().value_or(assigner_.position().step);
  ProgramState for_joiners = state_at(assigner_.anchor());
  if (balancing_ != nullptr) for_joiners.shares = balancing_->balancer().record();
  terms_ = store_->regroup(step, encode(for_joiners));
  if (terms_.joined) join();
  if (!assigner_.on_regroup(terms_)) stepper_.drop_prefetched();
  // Async workers then validate, and go on from, the same weights.
  if (terms_.joined || store_->type().async) model_->pull();
  if (terms_.repeat_validation) {
    state_.phase = Phase::kValidating;
    if (!terms_.stop) sharing_->settle();  // for a joiner
  }

  const StepPlan& plan = settings_->plan;
  const Position& position = assigner_.position();
  bool due = terms_.checkpoint && wants_checkpoint(false);
  if (state_.phase == Phase::kTraining && (position.ends_epoch(plan) || position.ends_run(plan))) {
    // A longer run would not settle here, so one that goes on from here must not have.
    if (sharing_->keeps_own_weights() && is_cut_short(position) && !settings_->leases_steps &&
        position.step != state_.saved_step && wants_checkpoint(true)) {
      checkpoint(position);
      due = false;
    }
    end_epoch();
    // The run's last checkpoint follows its validation; the others are written during theirs.
    due = due || (!position.ends_run(plan) && wants_checkpoint(false));
  } else if (state_.phase == Phase::kTraining && settings_->leases_steps) {
    due = due || (position == assigner_.anchor() && is_due(position.step));
  }
  if (due && !terms_.stop) checkpoint(position);
  mark(position);
}

void Trainer::join() {
  state_ = decode_program_state(terms_.state);
  lasting_state_ = encode_lasting_part(state_);
  assigner_ = make_assigner(*settings_, state_.position, *store_, balancing_);
  if (balancing_ != nullptr) balancing_->balancer().adopt(std::exchange(state_.shares, {}));
  model_->restore(state_.loss_scale);
  epoch_start_ = Clock::now();
  stepper_.restart_clock();
}

void Trainer::train() {
  // A loss scale follows from the replies. Without one, a step is marked as early as can be, so
  // that it can be saved even if all workers die while they compute the next.
  const bool sync = !settings_->leases_steps;
  const bool marks_early = !settings_->loss_scale;
  const auto before_push = [&](std::uint64_t step) {
    if (sync && is_due(step)) checkpoint(assigner_.before(step));
    if (sync && !marks_early) mark(assigner_.before(step));
  };
  const auto after_push = [&](std::uint64_t step) {
    sharing_->after_step();
    if (sync && marks_early) mark(assigner_.before(step + 1));
  };
  const bool ran_out = stepper_.run(assigner_.position().epoch, {before_push, after_push});
  regroup();
  if (ran_out) return;
  // The pass that was uploaded has left the queue, whatever the terms.
  stepper_.drop_prefetched();
  assigner_.rewind();
}

void Trainer::end_epoch() {
  const Position& position = assigner_.position();
  const bool saves = position.ends_epoch(settings_->plan) && files_->is_due(position.epoch + 1);
  if (saves || feeds_.validation != nullptr || position.ends_run(settings_->plan))
    sharing_->settle();
  const Time end = Clock::now();
  // If this fails, a resume ends the epoch again, and must not report it twice.
  if (saves) save_weights(position.epoch + 1);
  store_->report(EpochReport{position.epoch, end - epoch_start_, end - stepper_.last_step_end()});
  state_.phase = Phase::kValidating;
}

void Trainer::validate_epoch() {
  const Activity::Doing doing(store_->activity(), "validating");
  state_.phase = Phase::kValidated;
  if (feeds_.validation == nullptr) {
    // A job survives a loss during its last exchange only if a regroup follows.
    const bool settled =
        sharing_->keeps_own_weights() && assigner_.position().ends_run(settings_->plan);
    if (settled) regroup();
    return;
  }
  const Range share = slice_of({0, feeds_.validation_samples}, terms_.members, terms_.place);
  const std::optional<Score> score =
      score_validation(*model_, *feeds_.validation, share, settings_->batch, *store_);
  review_validation(score, share, feeds_, !flags_->max_bad_samples, *store_);
  if (score) {
    store_->report(
        ValidationReport{assigner_.position().epoch, score->samples, metrics_of(*score, *flags_)});
  } else {
    state_.phase = Phase::kValidating;
  }
  regroup();
}

void Trainer::save_weights(std::uint64_t epochs) {
  const Activity::Doing doing(store_->activity(), "saving the weights for --model-prefix");
  const auto save = [&] { files_->save(epochs, model_->weights(), state_.run); };
  if (store_->min_workers() == 0) {
    if (terms_.place == 0) save();
    // Otherwise another worker's checkpoint or mark could claim a file that was never written.
    return store_->barrier();
  }
  // If the first worker were lost or failed meanwhile, the others would finish without the file.
  enum : std::int64_t { kUntried, kSaved, kFailed };
  for (std::int64_t outcome = kUntried; outcome != kSaved;) {
    std::int64_t first = terms_.place;
    store_->all_reduce("who saves .params", std::span(&first, 1), {ReduceOp::kMin}).wait();
    std::string error = "another worker could not save for --model-prefix";
    if (first == terms_.place) {
      try {
        save();
        outcome = kSaved;
      } catch (const Error& failure) {
        error = failure.what();
        outcome = kFailed;
      }
    }
    store_->all_reduce("how saving ended", std::span(&outcome, 1), {ReduceOp::kMax}).wait();
    if (outcome == kFailed) throw Error(error);
  }
}

bool Trainer::is_due(std::uint64_t step) const {
  const std::uint64_t period = store_->checkpoint_steps();
  return period > 0 && step % period == 0 && step != state_.saved_step;
}

// Unless asked, a run on synthetic data is not interrupted for one, and a paced run keeps none.
bool Trainer::wants_checkpoint(bool last) const {
  if (store_->checkpoint_steps() > 0 || store_->checkpoints_asked_by_time()) return true;
  return !flags_->benchmark || (last && !flags_->paced_rate);
}

void Trainer::checkpoint(const Position& position) {
  if (!store_->checkpoints() || settings_->plan.steps() == 0) return;
  state_.saved_step = position.step;
  model_->note_work();
  // On a slow link the workers' own states would take minutes, and a finished run can do without.
  if (state_.phase == Phase::kTraining || !position.ends_run(settings_->plan)) sharing_->save();
  store_->checkpoint(position.step, encode(state_at(position)));
}

// By --max-steps.
bool Trainer::is_cut_short(const Position& position) const {
  const StepPlan& plan = settings_->plan;
  return position.ends_run(plan) &&
         (position.epoch + 1 < plan.end_epoch || !position.ends_epoch(plan));
}

void Trainer::mark(const Position& position) {
  if (store_->num_servers() == 0 || !wants_checkpoint(false)) return;
  const ProgramState state{.position = position,
                           .phase = state_.phase,
                           .loss_scale = model_->loss_scale_state(),
                           .saved_step = position.step};
  store_->mark_step(position.step, encode(state, lasting_state_));
}

ProgramState Trainer::state_at(const Position& position) const {
  ProgramState state = state_;
  state.position = position;
  state.loss_scale = model_->loss_scale_state();
  return state;
}

}  // namespace paceline
