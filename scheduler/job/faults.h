#pragma once

// Who is to blame for the end of a job, as data.

#include <vector>

#include "common/program/job_news.h"
#include "scheduler/job/roster.h"

namespace paceline {

struct Fault {
  JobNews::Kind kind = JobNews::Kind::kVanished;  // or kReported, kSilent or kAbsent
  wire::Role role = wire::WORKER;
  int rank = -1;  // negative: it had none yet
};

inline Fault fault_of(const Member& member, JobNews::Kind kind) {
  return {kind, member.join.role(), member.rank};
}

// Those that have not joined. Their ranks are unknown if others have joined without one.
inline std::vector<Fault> absentees(const Roster& roster) {
  std::vector<Fault> faults;
  for (const wire::Role role : {wire::WORKER, wire::SERVER}) {
    const std::vector<int> ranks = roster.free_ranks(role);
    const int absent = roster.wanted(role) - roster.joined(role);
    for (int i = 0; i < absent; ++i) {
      faults.push_back({JobNews::Kind::kAbsent, role, std::ssize(ranks) == absent ? ranks[i] : -1});
    }
  }
  return faults;
}

// There is at least one fault.
inline JobNews news_of(const std::vector<Fault>& faults, bool too_few_workers) {
  using Kind = JobNews::Kind;
  const Kind kind = faults.front().kind;
  const bool lost = kind == Kind::kVanished || kind == Kind::kSilent;
  JobNews news{lost && too_few_workers ? Kind::kTooFew : kind, {}};
  for (const Fault& fault : faults) {
    if (fault.rank >= 0) news.members.push_back({fault.role == wire::WORKER, fault.rank});
  }
  return news;
}

}  // namespace paceline
