#pragma once

#include <cstdint>
#include <mutex>
#include <optional>

#include "worker/kvstore/calls/job_connection.h"

namespace paceline {

// Asks the scheduler for batches before they are wanted, as far ahead as the round trip makes
// necessary. Any thread may call.
class LeaseQueue {
 public:
  // `job` must outlive this.
  explicit LeaseQueue(JobConnection& job) : job_(&job) {}

  // The oldest answer. `limit` is for the requests that follow it.
  std::optional<std::uint64_t> take(std::uint64_t limit);

  // After a regroup, which has taken all batches back.
  void forget();

 private:
  void ask_ahead(std::uint64_t limit);
  wire::Lease next_answer();

  JobConnection* job_;
  std::mutex mutex_;
  int depth_ = 4;
  int asked_ = 0;  // and not taken
  int taken_ = 0;  // since the last regroup or change of depth
};

}  // namespace paceline
