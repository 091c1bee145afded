#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/job/activity_words.h"
#include "scheduler/job/barrier.h"
#include "scheduler/job/grants/leases.h"
#include "scheduler/job/grants/staleness_gate.h"
#include "scheduler/job/job_config.h"

namespace paceline {

// Follows what the workers tell of their activity, and finds deadlocks and stuck workers. The
// arguments outlive it, and `now` is the job's time awake.
//
// A worker is stuck once it has made no move for the step timeout while another waited for it.
// Where nobody waits, or before the first step, long work is common and harms nobody. There only
// time counts in which the program shows no sign of work.
class ProgressWatch {
 public:
  struct Stuck {
    std::string peer;
    std::string cause;  // follows the worker's name
  };
  struct Findings {
    std::vector<std::string> warnings;
    std::vector<Stuck> stuck;
    std::string deadlock;    // the job's error
    std::string standstill;  // likewise, when all wait and none is to blame
  };

  // What is known of a worker that has made no move for a while.
  struct Pause {
    Seconds length{0};
    std::string waits_for;  // empty unless it waits
    std::string where;
  };

  ProgressWatch(const JobConfig& config, const Roster& roster, const Barrier& barrier,
                const StalenessGate& gate, const Leases& leases)
      : config_(config), roster_(roster), barrier_(barrier), gate_(gate), leases_(leases) {}

  void on_activity(const Member& worker, const wire::Activity& activity);
  // The worker has come to a barrier, a regroup or the gate, so its last report is out of date.
  void on_question(const Member& worker);

  // Call it several times a second, when the job has done all that its inputs allow.
  Findings review(Seconds now);

  std::optional<Pause> pause_of(const Member& worker) const;
  // For how long another worker has waited for this one.
  Seconds awaited(const Member& worker) const;
  // Whether any worker has told of its activity.
  bool informed() const { return !watched_.empty(); }

 private:
  // Times are those of `clock_`.
  struct Watched {
    const Member* worker = nullptr;  // only within a review
    wire::Activity activity;
    Seconds heard{0};
    Seconds moved{0};
    Seconds worked{0};  // a move, or a sign of work
    Seconds began_to_wait{0};
    Seconds awaited{0};
    Seconds warned{0};  // the length of the pause at that time

    bool waits() const;
    Seconds still() const { return activity.examined() ? heard - moved : Seconds(0); }
    Seconds idle() const { return activity.examined() ? heard - worked : Seconds(0); }
    Seconds waited() const { return waits() ? heard - began_to_wait : Seconds(0); }
  };
  using Workers = std::vector<Watched*>;
  struct Delay {
    Watched* watched = nullptr;
    Seconds length{0};
    Seconds counted{0};  // towards the step timeout
  };

  void advance_clock(Seconds now);
  bool is_held_as_reported(const Watched& watched) const;
  std::string describe_deadlock(const Workers& workers, std::size_t active) const;
  void measure_waits(const Workers& workers) const;
  std::vector<Delay> measure_delays(const Workers& workers, bool all_known) const;
  void find_stuck(const std::vector<Delay>& delays, Findings& findings) const;
  void check_standstill(const Workers& workers, Findings& findings);
  bool is_warning_due(Seconds length, Seconds& warned) const;
  bool is_overdue(Seconds length) const;

  const JobConfig& config_;
  const Roster& roster_;
  const Barrier& barrier_;
  const StalenessGate& gate_;
  const Leases& leases_;
  std::map<std::string, Watched> watched_;  // by peer
  // It stands while a member is silent, which may be what the others wait for.
  Seconds clock_{0};
  Seconds reviewed_{0};
  Seconds standstill_warned_{0};
  bool has_stepped_ = false;
};

}  // namespace paceline
