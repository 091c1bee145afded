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
  // It begins a new window in `ledger` whenever it has judged one.
  std::optional<Verdict> review(Ledger& ledger, const JobOutline& job);

 private:
  bool is_ripe(const Ledger& ledger) const;

  std::set<Cause> standing_;  // the causes of the last verdict returned
  std::string announced_;     // what that verdict came down to
  std::string challenger_;
  int challenges_ = 0;  // windows in a row that agreed on it
  int verdicts_ = 0;
};

}  // namespace paceline::verdict
