#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "proto/control.pb.h"

namespace paceline::test {

inline constexpr int kKeys = 3;
inline constexpr int kValidationSamples = 101;

struct Event {
  enum class Kind : std::uint8_t { kKill, kFreeze, kJoin, kStop };
  Kind kind = Kind::kKill;
  int tick = 0;    // from when the first worker has its first terms
  int worker = 0;  // joiners count on from the first workers, in the order of their events
};

// One epoch and a validation. The gradient of sample i takes 1 from element i of every key, so the
// weights show how often each sample was used.
struct ElasticScenario {
  std::uint64_t seed = 0;
  wire::Mode mode = wire::SYNC;
  int workers = 3;
  int servers = 2;
  int min_workers = 1;
  int samples = 40;
  int batch = 7;  // of a step
  std::optional<std::uint64_t> max_staleness;
  int slowness = 1;  // of the first worker
  std::vector<Event> events;
};

struct ElasticOutcome {
  bool ended = false;
  int ticks = 0;  // counted as events are
  std::string error;
  std::vector<std::vector<int>> uses;  // by key and sample, from the saved weights
  std::set<int> unfinished;            // samples that a lost worker had pushed and not reported
  std::vector<std::vector<float>> last_weights;  // of each worker that left by itself
  std::vector<std::uint64_t> last_steps;         // in their last terms
  std::uint64_t samples = 0;                     // by the job's metrics
  std::uint64_t validated = 0;
  std::uint64_t most_staleness = 0;
  int lost = 0;
  int entered = 0;
  int woken = 0;  // frozen workers that pushed again after they were given up
  int told = 0;   // those of them that heard so
  int strays = 0;
  std::vector<std::string> notices;
};

// Runs the real cores on this thread. A tick is 10 ms, the timeout 1 s, and the wait for a joiner
// 3 s. A frozen worker wakes once the job has regrouped without it, and pushes rubbish.
ElasticOutcome simulate(const ElasticScenario& scenario);

}  // namespace paceline::test
