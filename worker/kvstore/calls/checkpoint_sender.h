#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/base/task_thread.h"
#include "worker/kvstore/calls/job_connection.h"

namespace paceline {

// Sends a worker's share of its checkpoints in the background, as fast as the scheduler makes room.
// For one thread at a time, and for one checkpoint after another. The job must have ended for this
// worker before it is destroyed.
class CheckpointSender {
 public:
  explicit CheckpointSender(JobConnection& job) : job_(&job) {}

  // From now on write_state holds any amount in memory, and never waits for room.
  void queue_without_limit() { most_unsent_ = UINT64_MAX; }

  // Blocks while much is unsent. Throws as JobStatus does.
  void write_state(std::uint64_t number, const std::string& name, std::span<const std::byte> bytes);
  void finish(std::uint64_t number, std::uint64_t step, std::string program_state,
              std::vector<States> states);

 private:
  void begin(std::uint64_t number);
  void enqueue(Packet<wire::ToScheduler> packet);

  JobConnection* job_;
  std::uint64_t most_unsent_ = std::uint64_t{256} << 20;  // bytes
  std::uint64_t number_ = 0;
  std::uint64_t queued_ = 0;                    // bytes of that checkpoint, sent or not
  bool in_background_ = false;                  // some of it
  std::map<std::string, std::uint64_t> sizes_;  // of its named states
  std::optional<TaskThread> thread_;
};

// As KVStore::read_state. Any thread may call, and they take turns by `reading`.
void read_saved_state(JobConnection& job, std::mutex& reading, const std::string& name,
                      std::uint64_t offset, std::span<std::byte> bytes);

// Throws Error unless a state may have that name.
void check_state_name(const std::string& name);

}  // namespace paceline
