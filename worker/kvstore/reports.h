#pragma once

// What a training loop may tell the scheduler, which merges the workers' accounts into the log,
// metrics.jsonl and summary.json. Every worker makes the same reports, except that a leased
// step is reported only by the worker that took it.

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace paceline {

struct Setting {
  std::string name;
  std::string value;
  bool local = false;  // may differ between workers; worker 0's is shown
};

// Of a program whose workers take steps of their own between their exchanges.
struct LocalStepsDescription {
  std::uint64_t period = 0;  // the steps in which each weight is exchanged once; zero: every step
  std::string wire_type;     // such as "int4"
  // The workers have no step in common, though the store is a sync one. As in async mode, a step is
  // then one worker's batch, from KVStore::lease_below.
  bool leased = false;
};

struct RunDescription {
  std::vector<Setting> settings;
  std::vector<std::string> warnings;
  std::uint64_t total_steps = 0;  // for the progress bar; zero: unknown
  std::uint64_t log_every = 20;   // steps
  std::string model_json;         // saved beside the weights
  bool loader_only = false;       // the steps time the input, and train nothing
  // This program's words in the scheduler's advice, where "{}" stands for a number. The phrases
  // "async", "wire-dtype", "transport", "loader", "threads", "pack" and "cache" follow "with", and
  // so do "local-steps" and "min-workers". "staleness" names that bound. "overlap" is a sentence
  // for a job that its network holds up, and "other-model" one for a checkpoint that does not fit.
  // Any that is missing is in general words.
  std::map<std::string, std::string> phrases;
  // Keys are made as training goes. A joiner may then enter before it has made the job's inits,
  // and makes them alone afterwards, before any new one. The first worker present stands in for
  // worker 0.
  bool lazy_keys = false;
  LocalStepsDescription local_steps;
};

// The summary takes "accuracy" and "cross-entropy" from these.
struct Metric {
  std::string name;
  double sum = 0;  // over the samples
};

struct StepReport {
  std::uint64_t step = 0;
  std::uint64_t epoch = 0;
  std::uint64_t samples = 0;                 // this worker's
  std::chrono::duration<double> duration{};  // since its last step ended, without validation
  double learning_rate = 0;
  bool rate_dropped = false;  // a step schedule has just lowered it
  std::vector<Metric> metrics;
  std::uint64_t resident_bytes = 0;
};

struct EpochReport {
  std::uint64_t epoch = 0;
  std::chrono::duration<double> duration{};
  std::chrono::duration<double> idle{};  // the part of it after this worker's last step
};

struct ValidationReport {
  std::uint64_t epoch = 0;
  std::uint64_t samples = 0;  // this worker's
  std::vector<Metric> metrics;
};

struct SkippedSample {
  std::string place;  // also tells it from others, when several workers meet it
  std::string reason;
  std::uint64_t samples = 1;  // that are lost there
};

// A worker's part of a whole batch, in a job whose shares follow the workers' speeds.
struct WorkerShare {
  int rank = 0;
  std::uint64_t samples = 0;
  bool capped = false;  // it has no room for more

  bool operator==(const WorkerShare&) const = default;
};

// News of a worker's input, at any time. Workers need not make the same ones.
struct InputReport {
  std::string activity;  // that takes long, such as building an index; empty: none any more
  double fraction = 0;   // of it that is done
  std::vector<std::string> warnings;
  std::vector<SkippedSample> skipped;
  std::uint64_t most_skipped = 0;  // with more than this over the whole job, it fails
  std::string limit_text = "no more are allowed.";  // ends that error, after "and"

  std::vector<WorkerShare> shares;  // of all workers, told by one when they change
  std::uint64_t shares_from = 0;    // the first step that had them
};

}  // namespace paceline
