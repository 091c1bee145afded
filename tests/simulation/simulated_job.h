#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/protocol/packet.h"
#include "common/tensor/codec.h"
#include "common/tensor/optimizer.h"
#include "proto/control.pb.h"
#include "tests/simulation/network.h"
#include "tests/simulation/server_event.h"

namespace paceline::test {

struct Fault {
  enum class Kind : std::uint8_t { kKill, kFreeze };
  Kind kind = Kind::kKill;
  bool worker = true;
  int rank = 0;
  int tick = 0;
};

// What the shards sent of a checkpoint.
struct SavedState {
  int round = 0;                                                 // that comes next
  std::vector<std::pair<int, Packet<wire::ChunkStates>>> parts;  // with their shards
};

struct Scenario {
  std::uint64_t seed = 0;  // of timing, priorities and transports; the values never depend on it
  int workers = 1;
  int servers = 1;
  wire::Mode mode = wire::SYNC;
  std::vector<std::uint64_t> sizes;
  int rounds = 1;
  Optimizer optimizer;
  bool mean = false;
  std::optional<Fault> fault;
  Resets resets;
  Coding coding = Coding::kFloat32;     // of pushes
  std::optional<int> checkpoint_round;  // that it is taken before
  const SavedState* resumed = nullptr;
  bool backups = false;
  std::vector<ServerEvent> server_events;
  // If set, each round is a whole step. It lacks some keys, and overflows if it is_spoiled.
  std::optional<double> max_norm;
  bool omits_spoiled_steps = false;
};

using Weights = std::vector<std::vector<float>>;  // by key

struct Outcome {
  bool ended = false;  // every live member was told to stop
  bool fault_struck = false;
  int ticks = 0;
  std::string error;
  std::vector<Weights> workers;  // the last reply that each got
  Weights saved;                 // as the scheduler gathered them
  Weights checkpoint;
  std::vector<std::vector<double>> norms;  // by worker and whole step
  std::optional<SavedState> saved_state;   // unless a failover spoiled the checkpoint
  int started_at = 0;                      // a tick
  int failovers = 0;
  int moves = 0;  // of shards, those included
  int fenced = 0;
  int woken = 0;
  bool backed_up = false;  // at the end
  std::vector<wire::ShardReport> shards;
  std::size_t lost_to_resets = 0;
  std::size_t most_pending = 0;  // on one server at one time
  std::size_t left_pending = 0;
};

// What the workers of every scenario start from and push. All are small whole numbers.
float initial_value(std::size_t key, std::size_t element);
float pushed_value(int worker, int round, std::size_t key, std::size_t element);
double pushed_weight(int worker, int round);
inline bool is_spoiled(int round) { return round % 3 == 1; }

// Runs the real cores of a scheduler, servers and workers on this thread. A tick is 10 ms, and the
// timeout 5 s.
Outcome simulate(const Scenario& scenario);

}  // namespace paceline::test
