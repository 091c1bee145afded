#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/checkpoint/checkpoint_coordinator.h"
#include "scheduler/checkpoint/checkpoint_writer.h"
#include "scheduler/record/recorder.h"
#include "scheduler/resumption.h"

namespace paceline {

// Joins a job's checkpoints to its run directory and its recorder, for the scheduler and for a
// worker that runs alone. For one thread at a time.
class CheckpointSaver {
 public:
  // Reads the checkpoint to resume, if any. Throws CannotResume, after writing the summary.
  CheckpointSaver(const RecorderConfig& recorder, const JobConfig& job,
                  const CheckpointOptions& options);

  Recorder& recorder() { return recorder_; }
  CheckpointHooks& hooks() { return coordinator_; }
  bool refused() const { return coordinator_.refused(); }

  // Notices a stop, and reports what has been written. Call it often.
  void follow(const Job& job, Time now);

  // Starts the time that a last checkpoint is allowed, unless that has begun.
  void begin_stop(Time now);
  bool overdue(Time now) const { return deadline_ && now >= *deadline_; }
  // The last checkpoint will not be finished.
  void abandon();

  // Once the job has ended, lets the writing finish and has the recorder conclude. `keep_waiting`
  // is asked several times a second. Throws Error as the recorder does.
  void conclude(const Job& job, Time end, const std::function<bool()>& keep_waiting);

 private:
  CheckpointSaver(std::optional<Resumption> resumption, const RecorderConfig& recorder,
                  const JobConfig& job, const CheckpointOptions& options);

  CheckpointCoordinator::History history();
  void submit(Checkpoint checkpoint);
  void report_outcomes(Time now);
  void finish_writing(const std::function<bool()>& keep_waiting);
  void write_results(const Job& job, Time end, const std::function<bool()>& keep_waiting);
  void name_the_newest();
  bool restore_finished_run(Time end);

  std::filesystem::path directory_;
  Seconds stop_time_;
  bool launched_;                 // the launcher decides what follows a failure
  std::filesystem::path newest_;  // written or resumed
  std::optional<std::uint64_t> resumed_steps_;
  Recorder recorder_;
  CheckpointWriter writer_;
  CheckpointCoordinator coordinator_;
  std::optional<Time> deadline_;
  bool abandoned_ = false;
  bool stop_announced_ = false;
  bool fell_behind_ = false;
};

}  // namespace paceline
