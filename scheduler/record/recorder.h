#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/program/console.h"
#include "scheduler/job/effects.h"
#include "scheduler/job/job_config.h"
#include "scheduler/record/earlier_attempts.h"
#include "scheduler/record/metrics.h"
#include "scheduler/record/run_files.h"
#include "scheduler/record/run_history.h"
#include "scheduler/record/trace.h"
#include "scheduler/record/training_log.h"
#include "scheduler/telemetry/telemetry.h"
#include "scheduler/verdict/analyst.h"

namespace paceline {

struct RecorderConfig {
  std::filesystem::path directory;  // claimed by the caller; only where it is at the start
  Console::Status progress = Console::Status::kHidden;
  bool print_placement = false;
  bool alone = false;                    // one worker that is its own server and scheduler
  std::shared_ptr<Telemetry> telemetry;  // not null

  // The launcher then decides what follows a failure.
  bool launched() const { return progress == Console::Status::kRelayed; }
};

// Turns what a job learns into lines for the user and files in the run directory. Only the
// constructor and what says so wait for the disk.
class Recorder {
 public:
  // A run that is `resumed` has had its metrics.jsonl cut back to there. Any other that `continues`
  // keeps the lines of the steps that its program does not take again.
  Recorder(const RecorderConfig& config, std::shared_ptr<RunDisk> disk, const JobConfig& job,
           const RunHistory* resumed, bool continues, Time now);

  const RecorderConfig& config() const { return config_; }
  const std::shared_ptr<RunDisk>& disk() const { return writer_.disk(); }
  std::optional<std::uint64_t> resumed_from() const { return facts_.resumed_from; }
  std::uint64_t steps() const { return metrics_ ? metrics_->steps() : 0; }
  const TableTotals& tables() const { return facts_.tables; }

  // Throws Error once the workers have skipped more samples than they allow.
  void on_event(const job_event::Any& event, Time now);

  // What a checkpoint that is cut now must keep.
  RunHistory history(Time now);

  void print(std::string_view line) { console_.print(line); }
  // Waits a little for the lines to be written.
  void flush() { console_.settle(); }
  // Prints `text`, and adds it to metrics.jsonl as an `event`.
  void note(const std::string& event, const std::string& text, Time now);

  // Replaces status.json, or with no text removes it.
  void publish_status(std::string text);
  // Warns of a disk that does not answer, fills a directory that was made again, and lets go of old
  // metrics. Call it often.
  void watch_disk();
  // As MetricsFile::complete.
  void complete_metrics() { files_.metrics().complete(); }

  // The file of this run's weights, for the summary. Empty if there is none.
  void set_model(const std::filesystem::path& weights);

  // Waits for the disk, and writes the summary and the report. Throws Error if it cannot, for a run
  // with no `error` yet.
  void conclude(const std::string& error, Time now);

 private:
  void on_start(const Roster& roster);
  void on_description(const wire::RunDescription& description);
  void on_declaration(const wire::Declaration& declaration);
  void on_message(const Member& member, const wire::ToScheduler& message, Time now);
  void on_input(int rank, const wire::InputReport& report, Time now);
  void on_shares(const wire::InputReport& report, Time now);
  void on_account(const Member& member, const wire::Account& account, Time now);
  void on_failover(int shard, Time now);
  void on_loss(const Member& worker, Time now);
  void on_first_step(std::uint64_t number, Time now);
  void set_lines_aside(std::uint64_t begin);
  void go_on_after(std::uint64_t steps, Time now);
  void on_slowness(const job_event::Slowed& slowed);
  void add_member(const Member& member);
  void add_step(const JobStep& step, Time now);
  void add_epoch(const JobEpoch& epoch, Time now);
  std::optional<verdict::Verdict> final_verdict(Time now);
  RunMoment moment(Time now) const;
  RunFiles& files(Time now);
  void write_trace();
  void name_spare_files();
  void print_outcome();

  RecorderConfig config_;
  Time start_;
  Console console_;
  TrainingLog log_{console_};
  DiskWriter writer_;
  FileIdentity directory_ = disk()->location().identity();  // that TensorBoard's file is in
  RunFiles files_;
  RunFacts facts_;
  RunProgress resumed_;
  std::optional<EarlierAttempts> earlier_;   // until it is known where the program goes on
  std::uint64_t earlier_bytes_ = 0;          // of metrics.jsonl
  std::optional<Metrics> metrics_;           // from the start of the job
  std::optional<verdict::Analyst> analyst_;  // likewise
  std::optional<verdict::Trace> trace_;      // until it is written
  int present_;                              // workers
  bool analysing_ = true;                    // until that fails
  bool showing_ = true;                      // the telemetry, likewise
  bool start_is_news_ = false;
  bool placement_is_news_ = false;
  std::optional<Time> next_accounts_;  // for metrics.jsonl, from the first verdict on
  Time next_refresh_;                  // of the accounts that Prometheus sees
};

}  // namespace paceline
