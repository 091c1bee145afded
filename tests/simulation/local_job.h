#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/simulation/elastic_job.h"
#include "tests/support/toy_weights.h"

namespace paceline::test {

// Workers take local steps on ToyWeights, and then synchronize. In a step, the one that was started
// as number i has i + 1 samples.
struct LocalScenario {
  std::uint64_t seed = 0;
  int workers = 3;
  int servers = 2;
  int min_workers = 0;  // unless zero, rounds have a quorum
  bool backups = false;
  std::vector<std::uint64_t> sizes{700, 9, 300, 30, 500, 64};
  LocalOptions options{.period = 6, .wire_type = Coding::kInt4, .fragments = 3, .delay = 2};
  int steps = 15;                   // under a quorum: of the first to have taken so many
  std::vector<int> ticks_per_step;  // by worker; any others take 2
  // All ticks count from when the first worker has its first terms.
  std::vector<Event> events;  // kills, freezes and joins
  std::vector<ServerEvent> server_events;
  Resets resets;
  struct Pause {
    int worker = 0;
    int from = 0;
    int until = 0;
  };
  std::vector<Pause> pauses;  // of a worker's training, while its links go on
};

struct LocalOutcome {
  struct Worker {
    bool left = false;  // by itself
    ToyValues own;
    int steps = 0;
    int ticks_waited = 0;          // for replies, before the end
    std::uint64_t words_sent = 0;  // these five are of its turns
    std::uint64_t words_received = 0;
    std::uint64_t legs = 0;
    std::uint64_t late_legs = 0;   // whose round had ended without them
    std::uint64_t whole_legs = 0;  // of the first tensor, that got values in place of changes
    float least_statistic = 0;     // ever
  };

  bool ended = false;
  int ticks = 0;
  std::string error;
  ToyValues saved;  // the servers' weights
  std::uint64_t most_updates = 0;
  std::uint64_t bytes_to_backups = 0;
  std::vector<Worker> workers;
  int failovers = 0;
  int lost = 0;
  int entered = 0;
  std::size_t left_pending = 0;
};

// Runs the real cores on this thread. A tick is 10 ms, and the timeout 1 s.
LocalOutcome simulate(const LocalScenario& scenario);

}  // namespace paceline::test
