#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "common/base/clock.h"
#include "worker/train/loop/balancing.h"
#include "worker/train/loop/pass_queue.h"
#include "worker/train/loop/sample_log.h"
#include "worker/train/model/model.h"

namespace paceline {

// Takes training steps from one regroup to the next, and reports each once the servers have applied
// it: the scheduler takes a report to mean that the step's samples are not owed. The arguments
// outlive it.
class Stepper {
 public:
  struct Hooks {
    // Called in each step before its first push, with the step before it wholly applied.
    std::function<void(std::uint64_t step)> before_push;
    // And after its last, which may still be under way.
    std::function<void(std::uint64_t step)> after_push;
  };

  Stepper(const Flags& flags, const Settings& settings, BatchAssigner& assigner, Feed* feed,
          Model& model, KVStore& store, Balancing* balancing);

  // Returns, with nothing under way, when the epoch has no more for this worker or the job wants to
  // regroup. The result says whether it ran out.
  bool run(std::uint64_t epoch, const Hooks& hooks);

  // After a regroup that changed what the assigner gives out.
  void drop_prefetched() { queue_.drop(); }

  // The number after that of the last step begun, if there was one since the last call.
  std::optional<std::uint64_t> take_reached() { return std::exchange(reached_, std::nullopt); }

  // Time before this does not count towards the next step.
  void restart_clock() { last_step_end_ = Clock::now(); }
  Time last_step_end() const { return last_step_end_; }

 private:
  struct OpenStep {
    StepReport report;
    Score score;
    SampleLog::Samples samples;
    float loss_scale = 1;
  };

  bool begin_step(const GlobalBatch& batch);
  void upload(SampleLog::Samples& samples);
  void collect_pass();
  void report_step();
  void drain();
  StepReport begin_report(const GlobalBatch& batch) const;

  const Flags* flags_;
  const Settings* settings_;
  Feed* feed_;
  Model* model_;
  KVStore* store_;
  Balancing* balancing_;  // null: shares are equal
  PassQueue queue_;
  SampleLog log_;
  std::optional<OpenStep> open_;        // begun, and not reported
  std::optional<PlannedPass> running_;  // on the devices
  std::optional<std::uint64_t> reached_;
  Time last_step_end_ = Clock::now();
};

}  // namespace paceline
