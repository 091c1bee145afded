#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/program/console.h"
#include "scheduler/checkpoint/model_collector.h"
#include "scheduler/job/job.h"
#include "scheduler/record/metrics.h"
#include "scheduler/record/run_files.h"
#include "scheduler/record/run_history.h"
#include "scheduler/record/training_log.h"
#include "scheduler/telemetry/telemetry.h"
#include "scheduler/verdict/analyst.h"

namespace paceline {

struct RecorderConfig {
  std::filesystem::path directory;  // claimed by the caller
  Console::Status progress = Console::Status::kHidden;
  bool print_placement = false;
  bool alone = false;  // one worker that is its own server and scheduler
  // Of a run that goes on from a checkpoint. Its metrics.jsonl has been cut back to there.
  std::optional<RunHistory> resumed;
  std::shared_ptr<Telemetry> telemetry;  // not null
};

// Turns what a job learns into lines for the user and files in the run directory.
class Recorder final : public JobObserver {
 public:
  Recorder(const RecorderConfig& config, const JobConfig& job, Time now);

  void started(const Roster& roster) override;
  void agreed(const wire::Barrier& barrier) override;
  void reported(const Member& member, const Packet<wire::ToScheduler>& packet, Time now) override;
  void accounted(const Member& member, const Packet<wire::ToScheduler>& packet, Time now) override;
  void lost(const Member& worker, Time now) override;
  void entered(const Member& worker, std::uint64_t step, Time now) override;
  void regrouped(const wire::Terms& terms, Time now) override;
  void announce(const std::string& line) override { print(printable(line)); }

  // What a checkpoint that is cut now must keep.
  RunHistory history(Time now);

  void print(std::string_view line) { console_.print(line); }
  // Waits a little for the lines to be written.
  void flush() { console_.settle(); }
  // Prints `text`, and adds it to metrics.jsonl as an `event`.
  void note(const std::string& event, const std::string& text, Time now);

  // Saves the model of a job that succeeded, and the summary of any. Throws Error if it cannot.
  void conclude(const Job& job, Time now);
  void write_report() { config_.telemetry->write_report(); }

 private:
  void hear_worker(int rank, const wire::ToScheduler& message, Time now);
  void hear_input(int rank, const wire::InputReport& report, Time now);
  void add_step(const JobStep& step, Time now);
  void add_epoch(const JobEpoch& epoch, Time now);
  void take_account(const Member& member, const wire::Account& account, Time now);
  std::optional<verdict::Verdict> final_verdict(Time now);
  RunMoment moment(Time now) const;
  RunFiles& files(Time now);
  void write_trace();
  void save_model();
  void print_outcome();

  RecorderConfig config_;
  Time start_;
  Console console_;
  TrainingLog log_{console_};
  RunFiles files_;
  RunFacts facts_;
  ModelCollector model_;
  std::optional<Metrics> metrics_;           // from the start of the job
  std::optional<verdict::Analyst> analyst_;  // likewise
  bool trace_;                               // is still to be written
  int present_;                              // workers
  bool analysing_ = true;                    // until that fails
  bool showing_ = true;                      // the telemetry, likewise
  bool start_is_news_ = false;
  bool placement_is_news_ = false;
  std::optional<Time> next_accounts_;  // for metrics.jsonl, from the first verdict on
  Time next_refresh_;                  // of the accounts that Prometheus sees
};

}  // namespace paceline
