#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/base/clock.h"
#include "proto/control.pb.h"

namespace paceline {

struct JobConfig {
  int workers = 1;
  int servers = 1;
  std::optional<wire::Mode> mode;  // none: the workers'
  Seconds timeout{30};             // how long a member may be silent
  Seconds step_timeout{1800};      // how long a worker may be awaited; zero: for ever
  Seconds start_timeout{300};      // how long members have to join
  // That holds for servers alone, since a launcher says when a worker's command has ended.
  bool awaits_workers = false;
  std::uint64_t id = 1;   // tells this job's messages from another's; not zero
  bool encrypted = true;  // between workers and servers
  // Whether a member that goes before the start may be replaced, as by a service manager.
  bool keeps_ranks_open = false;
  std::string address;  // where the scheduler listens, for messages

  int min_workers = 0;         // zero: the loss of a worker ends the job, and none may join
  Seconds rejoin_timeout{60};  // how long a job with too few workers waits for more
  int planned_workers = 0;     // for whom the global batch is meant; zero: `workers`
  int restarts = 0;            // that came before this job
  bool backups = false;        // of the shards, so that the job can do without a server
  bool trace = false;
  wire::CheckpointTerms checkpoints;
};

}  // namespace paceline
