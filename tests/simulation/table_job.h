#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/simulation/elastic_job.h"

namespace paceline::test {

// Workers train the toy tables, and then each reads all their rows.
struct TableScenario {
  std::uint64_t seed = 0;
  int workers = 3;
  int servers = 2;
  int min_workers = 0;
  bool backups = false;
  bool async = false;
  bool fetches_ahead = true;
  bool checks_rows = false;  // against a plain fetch, at each step
  std::uint64_t steps = 6;
  std::vector<Event> events;  // kills, freezes and joins
  std::vector<ServerEvent> server_events;
  Resets resets;
};

using TableValues = std::vector<std::vector<float>>;  // by table

struct TableOutcome {
  struct Worker {
    bool left = false;                  // by itself
    std::vector<std::uint64_t> pushed;  // steps
    std::size_t confirmed = 0;          // of those
    int stale_fetches = 0;
    TableValues read;
  };

  bool ended = false;
  int ticks = 0;
  std::string error;
  std::vector<Worker> workers;
  int failovers = 0;
  bool first_shard_moved = false;
  int lost = 0;
  int entered = 0;
  std::size_t left_pending = 0;
};

TableOutcome simulate(const TableScenario& scenario);

}  // namespace paceline::test
