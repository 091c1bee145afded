#include "scheduler/run_writer.h"

#include <utility>

#include "common/base/error.h"
#include "common/run/run_directory.h"

namespace paceline {
namespace {

std::optional<Resumption> resume_or_record(RunDisk& disk, const RecorderConfig& recorder,
                                           const JobConfig& job, const CheckpointOptions& options) {
  try {
    std::optional<Resumption> resumption;
    disk.insist("the start", [&](const std::filesystem::path& run) {
      resumption = prepare_resumption(run, options.resume, job.restarts > 0);
    });
    return resumption;
  } catch (const Error& error) {
    try {
      record_failure(disk.location().find(), error.what(), job.workers,
                     recorder.alone ? 0 : job.servers);
    } catch (const Error& also) {
      warn(also.what());
    }
    throw;
  }
}

}  // namespace

RunWriter::RunWriter(const RecorderConfig& recorder, const JobConfig& job,
                     const CheckpointOptions& options)
    : RunWriter(std::make_shared<RunDisk>(recorder.directory), recorder, job, options) {}

RunWriter::RunWriter(const std::shared_ptr<RunDisk>& disk, const RecorderConfig& recorder,
                     const JobConfig& job, const CheckpointOptions& options)
    : RunWriter(disk, resume_or_record(*disk, recorder, job, options), recorder, job, options) {}

RunWriter::RunWriter(const std::shared_ptr<RunDisk>& disk, std::optional<Resumption> resumption,
                     const RecorderConfig& recorder, const JobConfig& job,
                     const CheckpointOptions& options)
    : recorder_(recorder, disk, job, resumption ? &resumption->history : nullptr,
                job.restarts > 0 || options.resume == kResumeAuto, Clock::now()),
      checkpoints_(recorder_, job, options, std::move(resumption)),
      model_(disk, job.servers, recorder.alone) {}

JobConfig RunWriter::complete(JobConfig config) {
  config.checkpoints = checkpoints_.coordinator().terms();
  return config;
}

std::optional<Effects> RunWriter::next_effects(Job& job) {
  std::optional<Effects> effects = job.next_effects();
  if (!effects) {
    checkpoints_.steer(job);
    model_.answer(job);
    effects = job.next_effects();
    if (!effects) return effects;
  }
  for (Order& order : effects->orders) {
    if (order.message.has_finish()) order.message.mutable_finish()->set_window(model_.window());
  }
  for (const job_event::Any& event : effects->events) {
    try {
      checkpoints_.on_event(event);
      model_.on_event(event);
      recorder_.on_event(event, Clock::now());
    } catch (const StrayMessage& stray) {
      job.note_stray(std::get<job_event::Received>(event).from->peer, stray);
    } catch (const Error& error) {
      job.abort(error.what());
      break;
    }
  }
  job.hold_barrier(checkpoints_.coordinator().restoring());
  return effects;
}

bool RunWriter::restore_finished_run() {
  const std::optional<std::uint64_t> resumed = recorder_.resumed_from();
  if (!resumed) return false;
  bool restored = false;
  try {
    // What is still to be written must not land in the files that come back.
    if (*resumed == recorder_.steps()) recorder_.complete_metrics();
    recorder_.disk()->attempt([&](const std::filesystem::path& run) {
      restored = restore_finished_summary(run, *resumed, recorder_.steps());
      if (restored) recorder_.config().telemetry->write_report(run);
    });
  } catch (const std::runtime_error&) {
    // Writing the summary will meet the same, and tell of it.
  }
  return restored;
}

// Returns why the model or the last checkpoint is missing, or "".
std::string RunWriter::save_results(bool wants_model) {
  SavedModel saved;
  try {
    saved = model_.save(wants_model);
  } catch (const std::bad_alloc&) {
    return "too little memory to save the model";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  recorder_.set_model(saved.weights);
  if (!saved.earlier.empty()) {
    recorder_.print(fmt::format("This run's model {}, so the earlier one was moved to {}",
                                saved.weights.empty() ? "was not written" : "has more infinities",
                                saved.earlier.string()));
  }
  if (checkpoints_.unsaved().empty()) return "";
  return fmt::format("training has ended, but its last checkpoint was not saved: {}.{}",
                     checkpoints_.unsaved(),
                     saved.weights.empty() ? "" : "\n  The model is in " + saved.weights.string());
}

void RunWriter::conclude(const Job& job, Time end, const std::function<bool()>& keep_waiting) {
  const bool failed = job.phase() == JobPhase::kFailed;
  if (failed) {
    recorder_.disk()->hurry(end + Seconds(checkpoints_.coordinator().terms().stop_seconds()));
    // The summary comes first, in case somebody is about to kill us.
    recorder_.conclude(job.error(), end);
    checkpoints_.note_failure(end);
    if (job.outcome().stop_signal != 0) checkpoints_.begin_stop(end);
  }
  checkpoints_.finish_writing(keep_waiting);
  if (failed) {
    const bool false_start =
        job.outcome().stop_signal == 0 && recorder_.resumed_from() == recorder_.steps();
    if (!false_start) checkpoints_.name_the_newest();
    // Wrong flags must not turn a finished run into a failed one.
    if (false_start && !recorder_.config().launched()) restore_finished_run();
  } else if (restore_finished_run()) {
    recorder_.print("The run had already finished. Results are in " +
                    recorder_.disk()->path().string());
  } else {
    const std::string error = save_results(job.outcome().save_model);
    model_.discard();
    recorder_.conclude(error, end);
    if (!error.empty()) throw Error(error);
  }
  // A worker that runs alone may now exit without its destructors.
  model_.discard();
  recorder_.flush();
}

}  // namespace paceline
