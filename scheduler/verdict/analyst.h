#pragma once

#include <cstdint>
#include <optional>

#include "scheduler/job/roster.h"
#include "scheduler/verdict/job_accounts.h"
#include "scheduler/verdict/watch.h"

namespace paceline::verdict {

// Follows a job's members and their accounts, to tell why it is no faster. It touches no file or
// clock.
class Analyst {
 public:
  Analyst(wire::Mode mode, bool alone)
      : job_{.async = mode == wire::ASYNC, .alone = alone}, accounts_(job_.async) {}

  void describe(const wire::RunDescription& description);
  void add_key(std::uint64_t elements) { job_.elements += elements; }
  void add_table() { job_.has_tables = true; }
  void enter(const Member& member);
  void lose(const Member& worker) { accounts_.worker_gone(worker.rank); }
  // With `moved`, some share is so different that earlier steps say little of the job.
  void set_shares(const wire::InputReport& report, bool moved);

  // Returns a verdict if it is news.
  std::optional<Verdict> add(const Member& member, const wire::Account& account);

  // On the run since its last change of membership. None if no step was timed. No account follows.
  std::optional<Verdict> conclude();

  const JobOutline& job() const { return job_; }
  const JobAccounts& accounts() const { return accounts_; }

 private:
  JobOutline job_;
  JobAccounts accounts_;
  VerdictWatch watch_;
};

}  // namespace paceline::verdict
