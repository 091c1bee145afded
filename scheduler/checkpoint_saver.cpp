#include "scheduler/checkpoint_saver.h"

#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/files/host_resources.h"
#include "common/run/run_directory.h"

namespace paceline {
namespace {

constexpr Seconds kPollPeriod{0.05};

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

RecorderConfig continued(RecorderConfig config, const std::optional<Resumption>& resumption) {
  if (resumption) config.resumed = resumption->history;
  return config;
}

std::optional<ResumePoint> take_point(std::optional<Resumption>& resumption) {
  if (!resumption) return std::nullopt;
  return ResumePoint{resumption->path, std::move(resumption->checkpoint)};
}

}  // namespace

CheckpointSaver::CheckpointSaver(const RecorderConfig& recorder, const JobConfig& job,
                                 const CheckpointOptions& options)
    : CheckpointSaver(resume_or_record(recorder, job, options), recorder, job, options) {}

CheckpointSaver::CheckpointSaver(std::optional<Resumption> resumption,
                                 const RecorderConfig& recorder, const JobConfig& job,
                                 const CheckpointOptions& options)
    : directory_(recorder.directory),
      stop_time_(options.stop_seconds),
      launched_(recorder.progress == Console::Status::kRelayed),
      recorder_(continued(recorder, resumption), job, Clock::now()),
      writer_(CheckpointFolder(directory_), options.keep),
      coordinator_(
          {job.servers, options}, take_point(resumption),
          {[this] { return history(); },
           [this](Checkpoint checkpoint) { submit(std::move(checkpoint)); },
           [this](const std::string& text) { recorder_.print("warning: " + printable(text)); },
           [] { return available_memory(); }}) {
  if (!resumption) return;
  newest_ = resumption->path;
  resumed_steps_ = resumption->history.progress.steps;
  for (const std::string& text : resumption->warnings)
    recorder_.print("warning: " + printable(text));
  recorder_.note("resume",
                 fmt::format("Resuming from {}, after {}", newest_.string(),
                             format_count(coordinator_.terms().step(), "step")),
                 Clock::now());
}

CheckpointCoordinator::History CheckpointSaver::history() {
  const RunHistory history = recorder_.history(Clock::now());
  return {history.progress.steps, format_history(history)};
}

void CheckpointSaver::submit(Checkpoint checkpoint) {
  if (writer_.submit(std::move(checkpoint)) && !std::exchange(fell_behind_, true)) {
    recorder_.print(
        "warning: checkpoints come faster than the disk takes them, so some are skipped");
  }
}

void CheckpointSaver::follow(const Job& job, Time now) {
  report_outcomes(now);
  if (job.stop_signal() == 0 || job.ended() || std::exchange(stop_announced_, true)) return;
  begin_stop(now);
  recorder_.print(fmt::format(
      "Stopping after a last checkpoint, within {:g} s. Interrupt again to stop at once.",
      stop_time_.count()));
}

void CheckpointSaver::report_outcomes(Time now) {
  for (const CheckpointWriter::Outcome& outcome : writer_.take_outcomes()) {
    for (const std::filesystem::path& old : outcome.removed) {
      recorder_.print(printable(
          fmt::format("warning: the disk is nearly full, so {} was removed early", old.string())));
    }
    if (outcome.error.empty()) {
      newest_ = outcome.path;
      recorder_.note(
          "checkpoint",
          fmt::format("Saved checkpoint {} ({})", newest_.string(), format_bytes(outcome.bytes)),
          now);
    } else {
      recorder_.print(printable(fmt::format(
          "warning: the checkpoint after {} was not saved: {}. {}",
          format_count(outcome.step, "step"), outcome.error,
          newest_.empty() ? "There is no earlier one." : newest_.string() + " is kept.")));
    }
  }
}

void CheckpointSaver::begin_stop(Time now) {
  if (!deadline_) deadline_ = now + stop_time_;
}

void CheckpointSaver::abandon() {
  abandoned_ = true;
  writer_.abandon();
}

void CheckpointSaver::finish_writing(const std::function<bool()>& keep_waiting) {
  while (!abandoned_ && !writer_.await(kPollPeriod)) {
    if (!keep_waiting() || overdue(Clock::now())) abandon();
  }
  // One that was all but done may still appear, and is then the one to name.
  if (abandoned_) writer_.await(4 * kPollPeriod);
  report_outcomes(Clock::now());
  if (!abandoned_) return;
  try {
    // A checkpoint has its name before the writer has synced the folder and reported it.
    if (const auto kept = CheckpointFolder(directory_).list(); !kept.empty())
      newest_ = kept.front();
  } catch (const Error& error) {
    warn(error.what());
  }
  recorder_.print(fmt::format("warning: the last checkpoint was abandoned unfinished.{}",
                              newest_.empty() ? " There is no earlier one." : ""));
}

void CheckpointSaver::name_the_newest() {
  if (newest_.empty() || refused()) return;
  if (launched_) return recorder_.print(fmt::format("Kept {}", newest_.string()));
  const bool own = same_file(run_of(newest_), directory_);
  recorder_.print(fmt::format("Kept {}. To continue from it, add --resume {}", newest_.string(),
                              (own ? directory_ : newest_).string()));
}

bool CheckpointSaver::restore_finished_run(Time end) {
  if (!resumed_steps_ || !restore_finished_summary(directory_, *resumed_steps_,
                                                   recorder_.history(end).progress.steps)) {
    return false;
  }
  recorder_.write_report();
  return true;
}

void CheckpointSaver::conclude(const Job& job, Time end,
                               const std::function<bool()>& keep_waiting) {
  write_results(job, end, keep_waiting);
  // A worker that runs alone may now exit without its destructors.
  recorder_.flush();
}

void CheckpointSaver::write_results(const Job& job, Time end,
                                    const std::function<bool()>& keep_waiting) {
  if (job.phase() == Job::Phase::kFailed) {
    // The summary comes first, in case somebody is about to kill us.
    recorder_.conclude(job, end);
    begin_stop(end);
    finish_writing(keep_waiting);
    const bool false_start =
        job.stop_signal() == 0 && resumed_steps_ == recorder_.history(end).progress.steps;
    if (!false_start) return name_the_newest();
    // Wrong flags must not turn a finished run into a failed one.
    if (!launched_) restore_finished_run(end);
    return;
  }
  finish_writing(keep_waiting);
  if (restore_finished_run(end)) {
    return recorder_.print(
        fmt::format("The run had already finished. Results are in {}", directory_.string()));
  }
  recorder_.conclude(job, end);
}

}  // namespace paceline
