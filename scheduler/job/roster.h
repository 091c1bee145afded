#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "proto/control.pb.h"

namespace paceline {

// A worker's progress, and its speed over the last few seconds.
struct Pace {
  std::uint64_t step = 0;  // one more than the latest that it reported
  double samples = 0;
  double seconds = 0;
  Seconds due{0};  // the job's time awake after which the next report is late

  void add(const wire::StepReport& report, Seconds now = {});
  double rate() const { return seconds > 0 ? samples / seconds : 0; }
  // The same, but it falls while a report is late.
  double rate_at(Seconds now) const;
};

// A joiner, which is a worker that comes to a running job, goes through these in turn.
enum class JoinStage : std::uint8_t {
  kAdmitted,   // the servers are being told of it
  kPreparing,  // it is welcome, and gets ready
  kEntering,   // the servers are being told to wait for it
  kMember,
};

struct Member {
  std::string peer;  // its connection
  wire::Join join;
  int rank = -1;    // known once all have joined, unless it asked for one
  int sharers = 1;  // the workers that it reduces with before pushing, itself included
  Seconds heard{0};
  Seconds answered{0};
  Pace pace;
  bool dismissed = false;  // it has been told to stop, and may go
  bool left = false;       // a worker whose program is done
  int departing = 0;       // the signal for which it is to leave a job that goes on
  JoinStage stage = JoinStage::kMember;
  std::uint64_t since = 1;               // the generation of its welcome
  std::optional<wire::Arrival> arrival;  // while it waits at a regroup

  bool is_worker() const { return join.role() == wire::WORKER; }
  bool is_joiner() const { return stage < JoinStage::kEntering; }
  bool joined_late() const { return since > 1; }
  bool is_awaited() const { return !dismissed && !left; }
  bool is_active() const { return is_worker() && !is_joiner() && !left; }

  // Such as "worker 3 (gpu-07)".
  std::string name() const;
};

// Who belongs to the job.
class Roster {
 public:
  Roster(int workers, int servers, std::optional<wire::Mode> mode)
      : wanted_workers_(workers), wanted_servers_(servers), mode_(mode) {}

  // Throws Error, with the reason to give the member, if it does not fit.
  Member& admit(const std::string& peer, const wire::Join& join);

  // The part of that which concerns the member's build, and the size of job that it expects.
  void require_fit(const wire::Join& join) const;

  // The part that concerns the rank that the member asks for.
  void require_free_rank(const wire::Join& join) const;

  // For a job that runs. The worker gets the rank that it asks for if that is free, and otherwise
  // the lowest that the launcher will not want again. Throws as `admit` does.
  Member& admit_joiner(const std::string& peer, const wire::Join& join);

  // Likewise. The server gets the rank of one that has gone, from its own host if there is one.
  Member& admit_late_server(const std::string& peer, const wire::Join& join);

  // Without workers, the mode goes back to `mode`.
  void remove(const std::string& peer, std::optional<wire::Mode> mode);

  // Null for a stranger.
  Member* find(const std::string& peer);
  const Member* find(const std::string& peer) const {
    const auto found = members_.find(peer);
    return found == members_.end() ? nullptr : &found->second;
  }
  const Member* find(wire::Role role, int rank) const;

  int wanted(wire::Role role) const {
    return role == wire::WORKER ? wanted_workers_ : wanted_servers_;
  }
  int joined(wire::Role role) const { return static_cast<int>(of(role).size()); }
  bool complete() const;

  // Such as "worker 1, worker 2 and server 0".
  std::string missing(const std::vector<wire::Role>& roles = {wire::WORKER, wire::SERVER}) const;

  // The ranks that nobody has, of those that the job starts with.
  std::vector<int> free_ranks(wire::Role role) const;

  // Members that asked for no rank take the free ones, in order of arrival. Throws Error if a
  // server has a loopback address, and a worker is on another host.
  void start();
  bool started() const { return started_; }

  // In order of rank, once those are assigned. Where workers come and go, ranks have gaps.
  const std::vector<Member*>& of(wire::Role role) const {
    return role == wire::WORKER ? workers_ : servers_;
  }
  // The workers that take part in steps.
  std::vector<Member*> active() const;
  std::map<std::string, Member>& all() { return members_; }

  // The scheduler's own if it was given one, else the first worker's.
  wire::Mode mode() const { return mode_.value_or(wire::SYNC); }

  // Whether all workers take every step. Otherwise each step is one worker's, under a lease.
  bool in_step() const { return mode() == wire::SYNC && !leases_steps_; }
  // For a sync job whose workers take local steps, each at its own pace.
  void lease_steps() { leases_steps_ = true; }

 private:
  void require_reach(const Member& worker) const;
  void require_same_store(const wire::Join& join);

  int wanted_workers_;
  int wanted_servers_;
  bool started_ = false;
  bool leases_steps_ = false;
  std::optional<wire::Mode> mode_;
  std::map<std::string, Member> members_;
  std::vector<Member*> workers_;
  std::vector<Member*> servers_;
  std::set<int> reserved_;              // ranks of workers that the launcher has started
  std::map<int, std::string> vacated_;  // the host of each server's rank that was given up
};

const char* name_of(wire::Mode mode);

}  // namespace paceline
