#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "common/table/rows.h"
#include "worker/kvstore/calls/job_membership.h"
#include "worker/kvstore/requests.h"

namespace paceline {

// Checks the arguments of all-reduces and broadcasts, and starts them. KVStore has the contracts.
// Any thread may call, within JobConnection::guarded.
class JobCollectives {
 public:
  // Both must outlive this.
  JobCollectives(JobConnection& job, JobMembership& membership)
      : job_(&job), membership_(&membership) {}

  // `values` are float64 if `floats`, and otherwise int64.
  Ticket all_reduce(const std::string& name, std::span<std::byte> values, bool floats,
                    const AllReduceOptions& options);
  Ticket all_reduce_rows(const std::string& name, std::span<const std::uint64_t> ids,
                         std::span<const float> values, std::size_t width,
                         std::shared_ptr<Rows> sum, bool mean);
  Ticket broadcast(const std::string& name, std::span<std::byte> buffer, int root);

 private:
  // False if this worker is alone.
  bool meets_others();
  Ticket start(wire::Collective call, std::span<std::byte> buffer);

  JobConnection* job_;
  JobMembership* membership_;
};

}  // namespace paceline
