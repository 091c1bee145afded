#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "proto/control.pb.h"
#include "tests/simulation/network.h"
#include "tests/simulation/server_event.h"

namespace paceline::test {

inline constexpr int kKeys = 3;
inline constexpr int kValidationSamples = 101;
inline constexpr int kSpoiledSample = 10;  // in whole steps, its gradient of one key overflows

struct Event {
  enum class Kind : std::uint8_t { kKill, kFreeze, kJoin, kStop, kSigterm };
  Kind kind = Kind::kKill;
  int tick = 0;    // from when the first worker has its first terms
  int worker = 0;  // joiners count on from the first workers, in the order of their events
};

// What a worker brings to one occasion of all-reduces and broadcasts.
struct CollectivePart {
  int rank = 0;
  bool is_root = false;
  std::uint64_t row_ids = 0;
  bool lost = false;  // then or later
};

// The sum of these shows in which order they were added.
inline double addend_of(int rank) { return rank % 2 == 0 ? 0.1 * (rank + 1) : 1e8 / (rank + 2); }

// Of the ids from 0 that are summed as rows, on some occasions few and on others many.
inline constexpr std::uint64_t kFewRowIds = 2;
inline constexpr std::uint64_t kManyRowIds = 16;
inline bool gives_row(int rank, std::uint64_t id) { return (id + rank) % 3 != 0; }

inline constexpr int kRootLost = -1;
inline constexpr int kGarbled = -2;

// What it takes away.
struct CollectiveResult {
  std::int64_t ranks = 0;  // the sum of a bit for each
  std::int64_t highest = 0;
  double sum = 0;
  int root = 0;                                // the rank whose bytes it has, or one of the above
  std::map<std::uint64_t, std::int64_t> rows;  // by id: the sum of a bit for each that gave it

  bool operator==(const CollectiveResult&) const = default;
};

struct CollectiveOccasion {
  std::vector<CollectivePart> parts;
  std::vector<CollectiveResult> results;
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
  // After each regroup, and beside the pushes of each sync step. One broadcast comes in pieces.
  bool collectives = false;
  // Otherwise each worker keeps its first share of the samples, and there is no validation.
  bool regroups = true;
  bool ticks_from_start = false;  // of the job, in place of its first terms
  std::vector<Event> events;
  bool backups = false;
  std::vector<ServerEvent> server_events;  // with ticks that count as the events' do
  Resets resets;                           // whose tick counts as the events' do
  std::optional<double> max_norm;          // if set, steps commit as a whole
};

struct ElasticOutcome {
  bool ended = false;
  int ticks = 0;  // counted as events are
  std::string error;
  std::vector<std::vector<int>> uses;  // by key and sample, from the saved weights
  std::set<int> unfinished;            // samples that a lost worker had pushed and not reported
  std::vector<std::vector<float>> last_weights;     // of each worker that left by itself
  std::vector<std::uint64_t> last_steps;            // in their last terms
  std::uint64_t samples = 0;                        // by the job's metrics
  std::vector<std::vector<float>> saved;            // by key
  std::map<std::uint64_t, std::set<double>> norms;  // of each whole step, as the survivors found it
  int broken_steps = 0;  // whose effect on the weights was not what their fate says
  std::uint64_t validated = 0;
  std::uint64_t most_staleness = 0;
  int lost = 0;
  int entered = 0;
  int woken = 0;  // frozen workers that pushed again after they were given up
  int told = 0;   // those of them that heard so
  int strays = 0;
  int failovers = 0;
  int short_sums = 0;  // that a sync worker which does not regroup has been given
  std::vector<std::string> notices;
  std::map<std::string, CollectiveOccasion> collectives;
};

// Runs the real cores on this thread. A tick is 10 ms, the timeout 1 s, and the wait for a joiner
// 3 s. A frozen worker wakes once the job has regrouped without it, and pushes rubbish.
ElasticOutcome simulate(const ElasticScenario& scenario);

}  // namespace paceline::test
