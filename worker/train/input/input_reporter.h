#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_set>

#include "common/base/clock.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {

// Tells the job about a worker's input. For one thread. Every call throws once the job has failed.
class InputReporter {
 public:
  explicit InputReporter(KVStore& store) : store_(&store) {}

  // May be called as often as is convenient. An empty activity ends the last.
  void progress(std::string_view activity, double fraction);

  // All workers have the same, so only rank 0's is passed on.
  void warn(const std::string& text);

  // The job fails once more than `most` different samples were skipped, by any of its workers.
  void limit_skipping(std::uint64_t most) { most_skipped_ = most; }
  void skip(std::span<const DamagedSample> damage);

 private:
  KVStore* store_;
  Time next_progress_;
  std::uint64_t most_skipped_ = 0;
  std::unordered_set<std::string> reported_;
};

}  // namespace paceline
