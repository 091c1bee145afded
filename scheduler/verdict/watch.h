#pragma once

#include <optional>
#include <set>
#include <string>

#include "scheduler/verdict/verdict.h"

namespace paceline::verdict {

// Decides when a running job's verdict is news. It goes by the workers' own durations.
class VerdictWatch {
 public:
  // Call it after each account. Returns the first verdict, and each that differs for long enough.
  // It begins a new window in `accounts` whenever it has judged one.
  std::optional<Verdict> review(JobAccounts& accounts, const JobOutline& job);

 private:
  bool is_ripe(const JobAccounts& accounts) const;

  std::set<Bottleneck> previous_;  // the causes of the last verdict returned
  std::string announced_;          // what that verdict came down to
  std::string candidate_;
  int agreements_ = 0;  // windows in a row that agreed on it
  int verdicts_ = 0;
};

}  // namespace paceline::verdict
