#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "scheduler/verdict/breakdown.h"

namespace paceline::verdict {

struct Remedy {
  std::string change;  // a word for scripts, such as "pack"
  double amount = 0;   // that goes with it, such as the shorter side
  std::string text;
  double expected_rate = 0;
};

struct Finding {
  Bottleneck cause = kCompute;
  double share = 0;  // of the time that goes to it; little or none while another cause hides it
  std::vector<std::string> hosts;
  std::vector<int> workers;
  std::vector<int> servers;
  std::string headline;
  std::string evidence;
  std::vector<Remedy> remedies;

  std::string advice() const;
};

// Why a job is no faster.
struct Verdict {
  std::vector<Finding> findings;  // at least one; the largest first
  std::vector<std::string> notes;
  double rate = 0;
  bool counts_samples = false;  // otherwise rates are of steps
  bool paced = false;
  bool conclusive = true;  // false: no cause was found, but some could not have been

  Bottleneck bottleneck() const { return findings.front().cause; }
  const char* bottleneck_name() const { return conclusive ? name_of(bottleneck()) : "unknown"; }
  // For the log. The first starts with `title`.
  std::vector<std::string> lines(const std::string& title) const;
};

// None if there are no steps. A cause in `previous` was named before, and needs less to stay.
std::optional<Verdict> judge(const Breakdown& breakdown, const JobOutline& job,
                             const std::set<Bottleneck>& previous = {});

}  // namespace paceline::verdict
