#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/program/checkpoint_options.h"
#include "scheduler/checkpoint/checkpoint_gathering.h"
#include "scheduler/checkpoint/checkpoint_restorer.h"
#include "scheduler/checkpoint/last_checkpoint.h"

namespace paceline {

// Decides when a job's checkpoints begin and when they are given up, passes them to a sink one at
// a time, and hands out the one that the job resumes. Like Job, it touches no socket, file or
// clock. A server's rank stands for its shard. An Error from it must fail the job.
class CheckpointCoordinator {
 public:
  using Events = CheckpointEvents;

  // `sink` outlives this.
  CheckpointCoordinator(const JobConfig& job, const CheckpointOptions& options,
                        std::optional<ResumePoint> resumed, CheckpointSink& sink, Events events);
  CheckpointCoordinator(const CheckpointCoordinator&) = delete;
  CheckpointCoordinator& operator=(const CheckpointCoordinator&) = delete;

  const wire::CheckpointTerms& terms() const { return terms_; }

  // Throws StrayMessage for a part that is out of turn.
  void on_event(const job_event::Any& event);
  // Does what the events, the sink and the time call for. Call it once the job has no more effects,
  // and several times a second. A job that has failed keeps its members until this releases them.
  void steer(Job& job, Time now);
  // What is to be read from the checkpoint that the job resumes, and then sent.
  std::vector<CheckpointRead> take_reads();

  // No more checkpoints are gathered, not even a last one.
  void abandon() { abandoned_ = true; }

  // While this holds, the workers must stay at their barrier.
  bool restoring() const { return restorer_ && !restorer_->done(); }
  // Whether the job failed because the checkpoint is another model's.
  bool refused() const { return restorer_ && restorer_->refused(); }

 private:
  // The checkpoint that is being gathered.
  struct Round {
    CheckpointGathering parts;
    // When the first worker, and when the last, had opened it.
    std::optional<std::string> early_history;
    std::optional<std::string> history;
    std::optional<Time> held_since;  // training has been held up by it
    std::optional<Time> orphaned_since;
    std::set<int> idle;  // workers that push no more, and have not since the cut
  };

  void agreed(const wire::Barrier& barrier);
  void receive(wire::Role role, int rank, const Packet<wire::ToScheduler>& packet);
  void gather(wire::Role role, int rank, const Packet<wire::ToScheduler>& packet);
  void worker_left(int rank);
  void worker_lost(int rank);
  void shard_moved(int shard);
  std::vector<int> workers_in(std::uint64_t number) const;

  void advance();
  void drop_if_unsound();
  void give_up();
  void take_again(const std::string& why);
  void end_round(std::uint64_t number);
  void tell_gathered(wire::Role role, int rank);

  void call_if_due(Job& job);
  void watch_disk(const Job& job);
  void watch_moved_shards();

  // These return whether the failed job's members are still needed.
  bool rescue(const Job& job);
  bool can_finish_round(const Job& job) const;
  bool search(const Job& job);
  void take_last(const MarkedStep& step);

  CheckpointSink* sink_;
  Events events_;
  wire::CheckpointTerms terms_;
  DeclaredJob job_;
  bool resident_ = false;  // the one worker keeps keys on its device
  std::optional<CheckpointRestorer> restorer_;
  std::vector<CheckpointOrder> orders_;
  Time now_;

  std::map<int, std::uint64_t> workers_;  // the last checkpoint that each takes no part in
  std::uint64_t gathered_ = 0;            // the number of the last one, kept or not
  std::uint64_t saved_step_ = 0;          // of the last that was kept
  std::optional<Round> round_;
  std::uint64_t unsound_from_ = 1;  // checkpoints that a lost worker has spoiled
  std::uint64_t unsound_to_ = 0;
  std::optional<Time> next_due_;
  bool gave_way_ = false;  // the last one, to training
  std::set<int> moved_;    // shards whose servers may have missed the next marker

  LastCheckpoint last_{events_};
  bool failed_ = false;
  bool abandoned_ = false;
};

}  // namespace paceline
