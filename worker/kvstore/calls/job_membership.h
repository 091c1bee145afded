#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "worker/kvstore/calls/checkpoint_sender.h"
#include "worker/kvstore/calls/job_connection.h"
#include "worker/kvstore/calls/lease_queue.h"
#include "worker/kvstore/terms.h"

namespace paceline {

// A worker's part in a job whose members come and go: its steps, regroups, leases and checkpoints.
// KVStore has the contracts. Any thread may call.
class JobMembership {
 public:
  // As Pipeline::describe, for calls that are not the pipeline's, tables' or collectives.
  using Describer = std::function<std::uint64_t(wire::Activity&)>;

  // Both must outlive this.
  JobMembership(JobConnection& job, Pipeline& pipeline, Describer other_calls);

  int members() const { return members_; }
  int place() const { return place_; }
  // Throws Error for a joiner that has not entered, which wants to do `what`.
  void require_entered(std::string_view what) const;

  // The scheduler must know of calls whose results depend on who takes part, so that it can end a
  // job whose program would not hear of a loss. These come before a push, and before any other.
  void note_push();
  void note_shared_call() {
    if (!regrouped_) note_push();
  }

  void note_local_steps(bool leased);

  bool begin_step(std::uint64_t step);
  Terms regroup(std::uint64_t step, std::string state, bool defers_joiners);

  // With no limit, it always gives a number.
  std::optional<std::uint64_t> lease(std::optional<std::uint64_t> limit);
  void start_leases(std::uint64_t next, std::span<const std::uint64_t> open);
  void set_max_staleness(std::uint64_t updates);

  void note_change() { changed_ = true; }  // of a key
  void write_state(const std::string& name, std::span<const std::byte> bytes);
  void checkpoint(std::uint64_t step, std::string program_state);
  // Until the scheduler has all of the last checkpoint.
  void await_checkpoint(bool to_leave);

  // Adds the pushes, pulls, collectives and the checkpoint that are under way, and what has ended.
  void describe(wire::Activity& report) const;

 private:
  // Returns a digest of those that have ended since the worker's welcome.
  std::uint64_t describe_calls(wire::Activity& report) const;

  JobConnection* job_;
  Pipeline* pipeline_;
  Describer other_calls_;
  std::atomic<int> members_;
  std::atomic<int> place_;
  std::atomic<bool> joining_;
  std::atomic<bool> regrouped_ = false;
  std::atomic<std::uint64_t> checkpoints_taken_ = 0;
  std::atomic<bool> changed_ = false;  // a key, since the last of those
  // That digest at the last regroup, from which a joiner counts. None if another thread had calls.
  std::optional<std::uint64_t> ended_before_ = 0;
  mutable std::mutex counting_;
  std::mutex noting_;
  bool noted_ = false;     // since the last regroup
  std::mutex loop_;        // for the rest, and held through each call of the loop
  bool stepping_ = false;  // the scheduler has been told that this program can regroup
  std::optional<std::uint64_t> max_staleness_;
  wire::Arrival next_arrival_;
  CheckpointSender sender_{*job_};
  std::unique_ptr<LeaseQueue> leases_ahead_;  // with leased local steps
};

}  // namespace paceline
