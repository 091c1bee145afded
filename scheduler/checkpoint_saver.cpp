#include "scheduler/checkpoint_saver.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/run/checkpoint_folder.h"

namespace paceline {
namespace {

constexpr Seconds kPollPeriod{0.05};

std::optional<ResumePoint> point_of(const std::optional<Resumption>& resumption) {
  if (!resumption) return std::nullopt;
  const SavedCheckpoint& saved = *resumption->checkpoint;
  return ResumePoint{resumption->path, saved.outline(), saved.states(), saved.tables().layers()};
}

// A run shares no files with another.
std::optional<TableChain> chain_of(const std::optional<Resumption>& resumption,
                                   const std::filesystem::path& directory) {
  const bool own = resumption && same_file(run_of(resumption->path), directory);
  return own ? resumption->checkpoint->chain() : std::nullopt;
}

}  // namespace

CheckpointSaver::CheckpointSaver(Recorder& recorder, const JobConfig& job,
                                 const CheckpointOptions& options,
                                 std::optional<Resumption> resumption)
    : recorder_(recorder),
      options_(resumption ? with_habits_of(*resumption, options) : options),
      writer_(recorder.disk(), options_, resumption ? resumption->infinities : 0, wakeup_,
              chain_of(resumption, recorder.disk()->path())),
      coordinator_(job, options_, point_of(resumption), writer_, events()) {
  recorder_.disk()->allow_making_room(options_.keep.value_or(1));
  if (!resumption) return;
  reader_.emplace(resumption->checkpoint, wakeup_);
  newest_ = resumption->path;
  for (const std::string& text : resumption->warnings) print_warning(text);
  recorder_.note("resume",
                 fmt::format("Resuming from {}, after {}", newest_.string(),
                             format_count(coordinator_.terms().step(), "step")),
                 Clock::now());
  if (options_.keep == kMostKept && !options.keep) {
    recorder_.print("Keeping every checkpoint. Pass --keep-checkpoints to keep fewer.");
  } else if (options_.keep != options.keep) {
    recorder_.print(fmt::format("Keeping {}, as before",
                                format_count(options_.keep.value_or(0), "checkpoint")));
  }
}

CheckpointCoordinator::Events CheckpointSaver::events() {
  return {.steps = [this] { return recorder_.steps(); },
          .history =
              [this](std::optional<std::uint64_t> steps) {
                RunHistory history = recorder_.history(Clock::now());
                history.habits = {options_.keep, options_.every_steps, options_.every_minutes};
                if (steps) history.progress.steps = *steps;
                return format_history(history);
              },
          .print = [this](const std::string& text) { recorder_.print(printable(text)); },
          .warn = [this](const std::string& text) { print_warning(text); },
          .missed =
              [this](const std::string& why) {
                unsaved_ = why;
                report_missing("a checkpoint", why);
              }};
}

void CheckpointSaver::on_event(const job_event::Any& event) {
  try {
    coordinator_.on_event(event);
  } catch (const StrayMessage&) {
    throw;
  } catch (const Error&) {
    coordinator_.abandon();
    throw;
  }
}

void CheckpointSaver::steer(Job& job) {
  wakeup_->clear();
  try {
    if (reader_) {
      reader_->submit(coordinator_.take_reads());
      for (CheckpointOrder& order : reader_->take_orders()) job.send(std::move(order));
    }
    coordinator_.steer(job, Clock::now());
  } catch (const Error& error) {
    if (job.ended()) print_warning(error.what());
    job.abort(error.what());
    coordinator_.abandon();
    coordinator_.steer(job, Clock::now());
  }
}

void CheckpointSaver::follow(const Job& job, Time now) {
  report_outcomes(now);
  if (job.holds_members()) {
    note_failure(now);
    if (overdue(now) || now >= *failure_deadline_) abandon();
  }
  if (job.outcome().stop_signal == 0 || job.ended() || std::exchange(stop_announced_, true)) return;
  begin_stop(now);
  recorder_.print(
      fmt::format("Stopping {}, within {:g} s. Interrupt again to stop at once.",
                  job.draining() ? "when the workers have ended" : "after a last checkpoint",
                  coordinator_.terms().stop_seconds()));
}

void CheckpointSaver::report_missing(const std::string& which, const std::string& why) {
  print_warning(
      fmt::format("{} was not saved: {}. {}", which, why,
                  newest_.empty() ? "There is no earlier one." : newest_.string() + " is kept."));
}

void CheckpointSaver::report_outcomes(Time now) {
  if (!fell_behind_ && writer_.has_skipped()) {
    fell_behind_ = true;
    print_warning("checkpoints come faster than the disk takes them, so some are skipped");
  }
  for (const CheckpointWriter::Outcome& outcome : writer_.take_outcomes()) {
    for (const std::filesystem::path& old : outcome.removed) {
      print_warning(fmt::format("the disk is nearly full, so {} was removed early", old.string()));
    }
    if (!outcome.pinned.empty()) {
      recorder_.print(fmt::format("More values are infinite than in {}, so that is kept as well",
                                  outcome.pinned.string()));
    }
    if (outcome.given_up) continue;
    if (!outcome.overtaken || !outcome.error.empty()) unsaved_ = outcome.error;
    if (outcome.error.empty()) {
      newest_ = outcome.path;
      std::string size = format_bytes(outcome.bytes);
      if (outcome.shared_bytes > 0)
        size +=
            fmt::format(", and {} shared with the one before", format_bytes(outcome.shared_bytes));
      recorder_.note("checkpoint", fmt::format("Saved checkpoint {} ({})", newest_.string(), size),
                     now);
    } else {
      report_missing("the checkpoint after " + format_count(outcome.step, "step"), outcome.error);
    }
  }
}

void CheckpointSaver::begin_stop(Time now) {
  writer_.hurry();
  if (!deadline_) deadline_ = now + Seconds(coordinator_.terms().stop_seconds());
}

void CheckpointSaver::note_failure(Time now) {
  writer_.hurry();
  if (!failure_deadline_) failure_deadline_ = now + Seconds(coordinator_.terms().stop_seconds());
}

// Without a signal nobody is about to kill us, and large tables take minutes to check and sync.
bool CheckpointSaver::disk_is_overdue(Time now) const {
  constexpr Seconds kLeastPatience{10};
  const Seconds patience = std::max(kLeastPatience, Seconds(coordinator_.terms().stop_seconds()));
  return overdue(now) || (failure_deadline_ && now >= *failure_deadline_ &&
                          now - writer_.last_progress() >= patience);
}

void CheckpointSaver::abandon() {
  abandoned_ = true;
  coordinator_.abandon();
  writer_.abandon();
}

void CheckpointSaver::finish_writing(const std::function<bool()>& keep_waiting) {
  writer_.insist();
  while (!abandoned_ && !writer_.await(kPollPeriod)) {
    if (!keep_waiting() || disk_is_overdue(Clock::now())) abandon();
  }
  // One that was all but done may still appear, and is then the one to name.
  if (abandoned_) writer_.await(4 * kPollPeriod);
  report_outcomes(Clock::now());
  if (!abandoned_) return;
  unsaved_ = "it was abandoned";
  try {
    // A checkpoint has its name before the writer has synced the folder and reported it.
    if (const auto kept = CheckpointFolder(recorder_.disk()->path()).list(); !kept.empty())
      newest_ = kept.front();
  } catch (const Error& error) {
    warn(error.what());
  }
  print_warning(fmt::format("the last checkpoint was abandoned unfinished.{}",
                            newest_.empty() ? " There is no earlier one." : ""));
}

void CheckpointSaver::name_the_newest() {
  if (newest_.empty() || coordinator_.refused()) return;
  if (recorder_.config().launched())
    return recorder_.print(fmt::format("Kept {}", newest_.string()));
  const std::filesystem::path directory = recorder_.disk()->path();
  const bool own = same_file(run_of(newest_), directory);
  recorder_.print(fmt::format("Kept {}. To continue from it, add --resume {}", newest_.string(),
                              (own ? directory : newest_).string()));
}

}  // namespace paceline
