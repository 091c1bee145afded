#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "scheduler/job/roster.h"

namespace paceline {

// Which workers reduce among themselves before they push: those that ask to and can share memory,
// if their pushes would cross a network.
class HostGroups {
 public:
  // The members have their ranks, and outlive it.
  HostGroups(const Roster& roster, int min_workers);

  // Names the workers that the member reduces with.
  void introduce(const Member& member, wire::Welcome& welcome) const;

  // A line for the log, on what is done or why it cannot be; "" if there is nothing to gain.
  std::string describe() const;

 private:
  using Host = std::pair<std::string, std::uint32_t>;  // a host, and a user

  std::map<Host, std::vector<const Member*>> groups_;  // of two or more, in order of rank
  std::string obstacle_;
};

}  // namespace paceline
