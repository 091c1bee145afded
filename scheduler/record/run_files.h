#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "common/run/metric_names.h"
#include "proto/control.pb.h"
#include "scheduler/record/metrics.h"
#include "scheduler/record/metrics_file.h"
#include "scheduler/record/share_history.h"
#include "scheduler/record/table_totals.h"
#include "scheduler/record/training_log.h"
#include "scheduler/verdict/analyst.h"

namespace paceline {

struct ShardSummary {
  std::string host;
  wire::ShardReport report;
};

// What a summary says, besides the metrics.
struct RunFacts {
  int workers = 0;
  int servers = 0;  // zero when the worker runs alone
  std::string mode;
  std::string error;  // empty: the run succeeded
  double seconds = 0;
  wire::RunDescription description;
  std::vector<ShardSummary> shards;
  int restarts = 0;
  int failovers = 0;
  std::optional<std::uint64_t> resumed_from;  // a step
  // The program's number for a step, less the run's. It is known from this attempt's first step on.
  std::optional<std::int64_t> step_offset;
  ChunkLayout layout{1};
  std::vector<std::string> key_names;
  TableTotals tables;
  ShareHistory shares;
  RunProgress earlier;  // for a job that fails before it starts
  std::string model;    // the file of this run's weights, within the run directory; or empty
};

// In async mode, the updates to a chunk between a worker's read and the arrival of its gradient.
struct Staleness {
  double mean = 0;
  std::uint64_t most = 0;
};

// None if the servers have measured none, or not yet reported.
std::optional<Staleness> staleness_of(const RunFacts& facts);

// Why a script's gradients did not pass through Paceline, if it has described itself so.
std::optional<std::string> reason_to_observe(const RunFacts& facts);

// Where in a run something happened.
struct RunMoment {
  std::uint64_t steps = 0;
  Seconds since_start{};
};

// Writes the JSON files of a run directory.
class RunFiles {
 public:
  // A run that `continues` adds to its metrics.jsonl. `listener` hears each new line of that.
  explicit RunFiles(DiskWriter& writer, bool continues = false,
                    std::function<void(const std::string& line)> listener = {});

  // Each adds a line to metrics.jsonl. None waits for the disk.
  void record_window(const LogWindow& window, std::uint64_t total_samples, Seconds since_start);
  // Where an attempt has failed.
  void record_stop(std::uint64_t total_samples, RunMoment moment);
  void record_epoch(const char* event, const JobEpoch& epoch, RunMoment moment);
  void record_skip(const wire::SkippedSample& sample, RunMoment moment);
  void record_shares(const ShareHistory& shares, RunMoment moment);
  void record_start(const RunFacts& facts, const verdict::Analyst& analyst, RunMoment moment);
  void record_placement(const RunFacts& facts, RunMoment moment);
  // Unless no step was timed.
  void record_accounts(const RunFacts& facts, const verdict::Analyst& analyst, RunMoment moment);
  void record_verdict(const verdict::Verdict& verdict, bool final, RunMoment moment);
  void record_note(const std::string& event, const std::string& text, int workers,
                   RunMoment moment);

  // The line that record_accounts would add, or none.
  static std::string accounts_line(const RunFacts& facts, const verdict::Analyst& analyst,
                                   RunMoment moment);

  MetricsFile& metrics() { return metrics_; }

  // Waits for the disk as RunDisk does. `metrics` and `analyst` are null if the job never started.
  void write_summary(const RunFacts& facts, const Metrics* metrics,
                     const verdict::Analyst* analyst = nullptr,
                     const verdict::Verdict* verdict = nullptr) const;

 private:
  void append(const std::string& line);

  RunDisk* disk_;
  MetricsFile metrics_;
  MetricNames names_;
  std::function<void(const std::string&)> listener_;
};

}  // namespace paceline
