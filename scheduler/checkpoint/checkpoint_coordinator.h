#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/program/checkpoint_options.h"
#include "scheduler/checkpoint/checkpoint_gathering.h"
#include "scheduler/checkpoint/checkpoint_restorer.h"

namespace paceline {

// A checkpoint to go on from.
struct ResumePoint {
  std::string name;  // for messages
  Checkpoint checkpoint;
};

// Gathers a job's checkpoints, one at a time, and hands out the one that it resumes. Like Job, it
// touches no socket, file or clock. An Error from it must fail the job.
class CheckpointCoordinator {
 public:
  struct History {
    std::uint64_t steps = 0;  // that it tells of
    std::string text;
  };
  struct Events {
    std::function<History()> history;  // of the run so far
    std::function<void(Checkpoint)> gathered;
    std::function<void(const std::string&)> warn;
    std::function<std::uint64_t()> free_memory;  // bytes
  };

  CheckpointCoordinator(int servers, const CheckpointOptions& options,
                        std::optional<ResumePoint> resumed, Events events);
  CheckpointCoordinator(const CheckpointCoordinator&) = delete;
  CheckpointCoordinator& operator=(const CheckpointCoordinator&) = delete;

  const wire::CheckpointTerms& terms() const { return terms_; }

  // The worker takes part in every checkpoint after number `taken`, which is 0 at the start.
  void worker_entered(int rank, std::uint64_t taken);
  void worker_left(int rank);
  void worker_lost(int rank);
  // The workers have been told of all who are lost, after checkpoint number `taken`. Until then
  // their state does not owe the samples of those, so their checkpoints are not kept.
  void regrouped(std::uint64_t taken);
  void agreed(const wire::Barrier& barrier);
  // A message with a CheckpointPart. Throws StrayMessage if it is out of turn.
  void receive(wire::Role role, int rank, const Packet<wire::ToScheduler>& packet);

  // While this holds, the workers must stay at their barrier.
  bool restoring() const { return !restorer_.done(); }
  std::vector<CheckpointOrder> take_orders();

  // Whether the job failed because the checkpoint is another model's.
  bool refused() const { return refused_; }

 private:
  void describe(const wire::RunDescription& description);
  void declare(const wire::Declaration& declaration);
  void check_memory();
  void claim(std::uint32_t number, bool required);
  void hand_out();
  void require_all_claimed();
  [[noreturn]] void refuse(const std::string& difference);
  void advance();
  void tell_gathered(int worker);

  bool resident_ = false;  // the one worker keeps keys on its device
  Events events_;
  wire::CheckpointTerms terms_;
  ChunkLayout layout_;
  Checkpoint blank_;  // what is known of the job, with no values

  std::uint64_t most_bytes_ = 0;  // that a checkpoint of the declared keys may take
  bool warned_of_memory_ = false;

  std::optional<ResumePoint> resumed_;         // without its keys
  std::map<std::string, KeyState> unclaimed_;  // its keys that the job has not declared
  std::map<std::uint32_t, KeyState> claimed_;  // those to hand out at the next barrier
  CheckpointRestorer restorer_;
  bool refused_ = false;
  std::string other_way_;  // the program's advice after a refusal

  std::map<int, std::uint64_t> workers_;          // the last checkpoint that each takes no part in
  std::uint64_t gathered_ = 0;                    // the number of the last one
  std::optional<CheckpointGathering> gathering_;  // the next
  // When the first worker, and when the last, had begun to send it.
  std::optional<History> early_history_;
  std::optional<History> late_history_;
  std::uint64_t unsound_from_ = 1;  // checkpoints that a lost worker has spoiled
  std::uint64_t unsound_to_ = 0;
  std::vector<CheckpointOrder> orders_;
};

}  // namespace paceline
