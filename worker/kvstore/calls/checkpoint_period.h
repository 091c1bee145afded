#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>

#include "common/base/error.h"

namespace paceline {

// The job's --checkpoint-steps, which only the program can follow. One that does not is stopped
// when the first checkpoint is overdue, before more work than that is at stake. Any thread may
// call.
class CheckpointPeriod {
 public:
  explicit CheckpointPeriod(std::uint64_t steps) : steps_(steps), heeded_(steps == 0) {}

  std::uint64_t read() {
    heeded_ = true;
    return steps_;
  }

  void note_checkpoint() { heeded_ = true; }

  // Throws UsageError if that key has had more pushes than a period has steps.
  void note_push(const std::string& key) {
    if (heeded_) return;
    const std::lock_guard lock(mutex_);
    // A loop that counts from 0 has pushed once more by then.
    if (++pushes_[key] <= steps_ + 1) return;
    fail<UsageError>(
        "--checkpoint-steps {} would save nothing, because this program takes no checkpoint by "
        "then.\n  Leave that option out, or have the loop call checkpoint() every checkpoint_steps "
        "steps.",
        steps_);
  }

 private:
  const std::uint64_t steps_;
  std::atomic<bool> heeded_;
  std::mutex mutex_;
  std::unordered_map<std::string, std::uint64_t> pushes_;
};

}  // namespace paceline
