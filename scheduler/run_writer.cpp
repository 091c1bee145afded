#include "scheduler/run_writer.h"

#include <utility>

#include "common/base/error.h"
#include "common/run/run_directory.h"

namespace paceline {
namespace {

std::optional<Resumption> resume_or_record(const RecorderConfig& recorder, const JobConfig& job,
                                           const CheckpointOptions& options) {
  try {
    return prepare_resumption(recorder.directory, options.resume, job.restarts > 0);
  } catch (const Error& error) {
    try {
      record_failure(recorder.directory, error.what(), job.workers,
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
    : RunWriter(resume_or_record(recorder, job, options), recorder, job, options) {}

RunWriter::RunWriter(std::optional<Resumption> resumption, const RecorderConfig& recorder,
                     const JobConfig& job, const CheckpointOptions& options)
    : recorder_(recorder, job, resumption ? &resumption->history : nullptr, Clock::now()),
      checkpoints_(recorder_, job.servers, options, std::move(resumption)) {}

JobConfig RunWriter::complete(JobConfig config) {
  config.checkpoints = checkpoints_.coordinator().terms();
  return config;
}

std::optional<Effects> RunWriter::next_effects(Job& job) {
  std::optional<Effects> effects = job.next_effects();
  if (!effects) {
    for (CheckpointOrder& order : checkpoints_.coordinator().take_orders())
      job.send(std::move(order));
    for (auto& [peer, answer] : checkpoints_.streamed_model().take_answers())
      job.send(peer, std::move(answer));
    return job.next_effects();
  }
  for (const job_event::Any& event : effects->events) {
    try {
      checkpoints_.on_event(event);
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
  const bool restored = resumed && restore_finished_summary(recorder_.config().directory, *resumed,
                                                            recorder_.steps());
  if (restored) recorder_.config().telemetry->write_report();
  return restored;
}

void RunWriter::conclude(const Job& job, Time end, const std::function<bool()>& keep_waiting) {
  const bool failed = job.phase() == JobPhase::kFailed;
  if (failed) {
    // The summary comes first, in case somebody is about to kill us.
    recorder_.conclude(job.error(), end);
    checkpoints_.begin_stop(end);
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
                    recorder_.config().directory.string());
  } else {
    const std::string error = checkpoints_.save_results(job.outcome().save_model);
    recorder_.conclude(error, end);
    if (!error.empty()) throw Error(error);
  }
  // A worker that runs alone may now exit without its destructors.
  checkpoints_.streamed_model().discard();
  recorder_.flush();
}

}  // namespace paceline
