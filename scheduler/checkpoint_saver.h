#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "scheduler/checkpoint/checkpoint_coordinator.h"
#include "scheduler/checkpoint/checkpoint_reader.h"
#include "scheduler/checkpoint/checkpoint_writer.h"
#include "scheduler/record/recorder.h"
#include "scheduler/resumption.h"

namespace paceline {

// Saves a job's checkpoints in the run directory, and tells the user of them.
class CheckpointSaver {
 public:
  // `recorder` outlives it.
  CheckpointSaver(Recorder& recorder, const JobConfig& job, const CheckpointOptions& options,
                  std::optional<Resumption> resumption);

  CheckpointCoordinator& coordinator() { return coordinator_; }
  // Throws as the coordinator does.
  void on_event(const job_event::Any& event);
  // Has the job send what is due, once it has no more effects. An error fails the job. The
  // descriptor is readable when more may be due.
  void steer(Job& job);
  int descriptor() const { return wakeup_->fd(); }

  // Notices a stop, and reports what has been written. Call it often.
  void follow(const Job& job, Time now);
  // At a signal. Starts the time that a last checkpoint is allowed, unless that has begun.
  void begin_stop(Time now);
  // Likewise at a failure, but that time binds only the members, and a disk that does nothing.
  void note_failure(Time now);
  bool overdue(Time now) const { return deadline_ && now >= *deadline_; }
  // The last checkpoint will not be finished.
  void abandon();

  // These are for after the job's end. `keep_waiting` is asked several times a second.
  void finish_writing(const std::function<bool()>& keep_waiting);
  void name_the_newest();
  // Why the last checkpoint is missing, or "".
  const std::string& unsaved() const { return unsaved_; }

 private:
  CheckpointCoordinator::Events events();
  bool disk_is_overdue(Time now) const;
  void report_outcomes(Time now);
  void report_missing(const std::string& which, const std::string& why);
  void print_warning(const std::string& text) { recorder_.print("warning: " + printable(text)); }

  Recorder& recorder_;
  std::filesystem::path newest_;  // written or resumed
  CheckpointOptions options_;
  std::string unsaved_;  // why the last checkpoint is not there
  std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  CheckpointWriter writer_;
  std::optional<CheckpointReader> reader_;
  CheckpointCoordinator coordinator_;
  std::optional<Time> deadline_;
  std::optional<Time> failure_deadline_;
  bool abandoned_ = false;
  bool stop_announced_ = false;
  bool fell_behind_ = false;
};

}  // namespace paceline
