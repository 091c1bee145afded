#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/base/clock.h"
#include "proto/control.pb.h"

namespace paceline {

struct MetricSum {
  std::string name;
  double sum = 0;
  std::uint64_t samples = 0;  // of the reports that had it
};

// Sums of metrics over some samples. A metric may be missing from some steps or workers.
class MetricSums {
 public:
  std::uint64_t samples = 0;

  void add(const MetricSum& metric);
  void add(const MetricSums& other);
  // In the order first seen.
  const std::vector<MetricSum>& sums() const { return sums_; }
  // Empty if there are no samples.
  std::vector<std::pair<std::string, double>> means() const;
  std::optional<double> mean(const std::string& name) const;

 private:
  std::vector<MetricSum> sums_;
  std::map<std::string, std::size_t> places_;
};

// A step that is complete over the whole job.
struct JobStep {
  std::uint64_t number = 0;  // how many came before it
  std::uint64_t epoch = 0;
  double learning_rate = 0;
  bool rate_dropped = false;
  std::uint64_t resident_bytes = 0;  // of the largest worker
  MetricSums metrics;
  double least_seconds = 0;  // that any worker took; zero in async mode, where steps overlap
};

struct JobEpoch {
  std::uint64_t epoch = 0;
  double seconds = 0;
  MetricSums metrics;
};

// What a run has done so far, apart from its pace.
struct RunProgress {
  std::uint64_t steps = 0;
  std::uint64_t samples = 0;
  std::uint64_t skipped_samples = 0;
  std::set<std::string> skipped_places;
  MetricSums last_epoch;
  MetricSums last_validation;
  std::map<std::uint64_t, MetricSums> open_epochs;  // of complete steps
};

// Merges the workers' reports into one account of the job. Each `add` returns the whole once its
// last part is in. Durations are the workers' own, so no clocks need agree.
class Metrics {
 public:
  struct Completed {
    std::vector<JobStep> steps;
    std::vector<JobEpoch> epochs;
  };

  Metrics(int workers, wire::Mode mode, RunProgress resumed = {});

  RunProgress progress() const;

  // Before the first step, for a run whose earlier attempts have done so much.
  void go_on_from(const RunProgress& earlier) {
    done_.steps = earlier.steps;
    done_.samples = earlier.samples;
  }

  // Returns what waited only for this worker. A validation without its part is never complete.
  Completed lose(int worker);
  void enter(int worker);
  // Every report from before the regroup is in.
  void regrouped();

  std::optional<JobStep> add(int worker, const wire::StepReport& report);
  std::optional<JobEpoch> add(int worker, const wire::EpochReport& report);
  std::optional<JobEpoch> add(const wire::ValidationReport& report);
  // Returns whether no worker had skipped it before.
  bool add(const wire::SkippedSample& sample);

  // Before the first step, for a sync job in which each step is one worker's all the same.
  void lease_steps() { sync_ = false; }

  // For a run whose first steps are no slower than the rest: if it is short, they are timed too.
  void time_short_runs_whole() { times_short_runs_whole_ = true; }

  std::uint64_t steps() const { return done_.steps; }
  std::uint64_t samples() const { return done_.samples; }
  std::uint64_t skipped_samples() const { return done_.skipped_samples; }
  const MetricSums& last_epoch() const { return done_.last_epoch; }
  const MetricSums& last_validation() const { return done_.last_validation; }

  // After each worker's first three steps, and without validation.
  std::optional<double> samples_per_second() const;
  std::optional<double> mean_step_seconds() const;

 private:
  struct Stretch {
    std::uint64_t steps = 0;
    std::uint64_t samples = 0;
    double seconds = 0;
  };
  struct Timing {
    Stretch start;
    Stretch rest;
    std::uint64_t steps = 0;  // also in earlier memberships
    double idle_seconds = 0;  // that count once another step follows
  };
  template <typename Whole>
  struct Partial {
    Whole whole;
    std::size_t reports = 0;
    std::set<int> reporters;  // that are still members
  };

  Stretch timed(const Timing& timing) const;
  // Of the members together: their samples, over the time that their summed rates imply.
  Stretch joint_stretch() const;
  Stretch summed_stretch() const;
  void change_membership();
  std::optional<JobStep> complete_step(std::uint64_t number);
  std::optional<JobEpoch> complete_epoch(std::uint64_t number);

  bool sync_;
  bool times_short_runs_whole_ = false;
  std::map<int, Timing> timings_;  // by rank, since the membership last changed
  Stretch earlier_joint_;
  Stretch earlier_summed_;
  std::size_t validators_;
  std::map<std::uint64_t, Partial<JobStep>> open_steps_;
  std::map<std::uint64_t, Partial<JobEpoch>> open_epochs_;
  std::map<std::uint64_t, Partial<JobEpoch>> open_validations_;
  RunProgress done_;  // without its open epochs
};

}  // namespace paceline
