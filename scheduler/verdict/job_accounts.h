#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "proto/accounts.pb.h"
#include "proto/reports.pb.h"

namespace paceline::verdict {

// Where a member runs.
struct Location {
  std::string host;
  std::string network;  // equal for members that share a link
  std::string machine;  // equal for members that share cores and memory
  int sharers = 1;      // the workers among whom one worker's traffic is divided
};

// What a verdict needs to know of a job, besides its accounts.
struct JobOutline {
  bool async = false;  // or the steps are leased all the same
  bool alone = false;  // one worker that is its own server
  bool paced = false;
  bool loader_only = false;
  bool observed = false;       // its script began with a back end of its own
  std::uint64_t elements = 0;  // of all keys
  bool has_tables = false;     // whose rows could be fetched ahead
  bool fetches_ahead = false;
  std::map<int, Location> workers;  // by rank; also those that have gone
  std::map<int, Location> servers;
  std::map<std::string, std::string> phrases;  // the program's own words for each change
  wire::LocalStepsDescription local_steps;

  bool takes_local_steps() const { return local_steps.period() > 0; }
  // The steps in which each element is exchanged once.
  double exchange_period() const {
    return takes_local_steps() ? static_cast<double>(local_steps.period()) : 1;
  }

  bool balanced = false;  // its shares follow the workers' speeds
  std::set<int> capped;   // the workers that have no room for larger ones

  // No gradient passes the servers, so the waits for the exchange are for the script's own.
  bool reduces_itself() const { return observed && elements == 0; }
  // Some of the time that counts as computing may be a wait for other workers.
  bool has_unseen_waits() const { return reduces_itself() && phrases.contains("unseen"); }
};

// All durations below are sums in seconds.

struct LinkSums {
  double bytes_sent = 0;
  double bytes_received = 0;
  double limited = 0;
};

struct WorkerSums {
  double steps = 0;
  double samples = 0;
  double seconds = 0;
  double input = 0;
  double copies = 0;
  double exchange = 0;
  double peers = 0;
  double checkpoint = 0;
  // In sync mode, against the other workers in the same step:
  double longer_wait = 0;   // for the exchange, than the shortest
  double shorter_work = 0;  // than the longest
  wire::InputAccount loader;
  wire::EncryptionAccount encryption;
  std::map<int, LinkSums> links;  // by server
};

struct ServerSums {
  double seconds = 0;
  double busy = 0;
  double working = 0;
  double pushes = 0;
  double staleness_sum = 0;
  double staleness_count = 0;
  double staleness_most = 0;
  double row_bytes_received = 0;
  double row_bytes_sent = 0;
  int cores = 0;
  wire::EncryptionAccount encryption;
  std::map<int, LinkSums> links;    // by worker
  std::map<int, LinkSums> backups;  // by server
};

// The accounts of some stretch of a run.
struct Period {
  std::map<int, WorkerSums> workers;
  std::map<int, ServerSums> servers;

  // Means over the workers.
  double steps() const;
  double seconds() const;
};

// Adds up the members' accounts, leaving out warm-up. Its memory depends on the size of the job,
// and not on its length. It reads no clock.
class JobAccounts {
 public:
  explicit JobAccounts(bool async) : async_(async) {}

  // Before the first step, for a sync job whose workers have no step in common.
  void lease_steps() { async_ = true; }

  // Each begins a new stretch, if this one has any steps. The steps around it are not timed.
  void worker_entered(int rank);
  void worker_gone(int rank);
  void shares_changed() { begin_stretch(); }

  void add_worker(int rank, const wire::Account& account);
  void add_server(int rank, const wire::Account& account);

  // Counts the steps that some workers have not reported, and never will.
  void close();

  bool is_present(int worker) const { return workers_.contains(worker); }
  // Whether every worker that is present has a step in the window.
  bool window_is_whole() const;
  std::size_t open_steps() const { return open_.size(); }

  const Period& run() const { return run_; }
  // Since the last change of membership, or up to it if little has happened since.
  const Period& stretch() const;
  const Period& window() const { return window_; }
  void begin_window() { window_ = {}; }

 private:
  struct Worker {
    std::uint64_t steps = 0;
    double seconds = 0;
    bool disturbed = false;       // by a change of membership, since its last steps
    std::uint64_t calm_from = 0;  // the count of steps from which that is over
    std::uint64_t next_step = 0;
    wire::InputTrial trial;
  };
  struct Server {
    wire::ServerAccount last;
    bool warm = false;
  };
  struct OpenStep {
    std::vector<std::pair<int, wire::StepTimes>> workers;
    bool warm = true;
  };

  template <typename Action>
  void for_periods(Action action) {
    for (Period* period : {&run_, &stretch_, &window_}) action(*period);
  }
  void add_step(int rank, Worker& worker, const wire::StepTimes& times);
  void settle(const OpenStep& step);
  void settle_complete_steps();
  void begin_stretch();

  bool async_;
  bool stepped_ = false;           // any worker
  std::map<int, Worker> workers_;  // that are present
  std::map<int, Server> servers_;
  std::map<std::uint64_t, OpenStep> open_;
  Period run_;
  Period earlier_stretch_;
  Period stretch_;
  Period window_;
};

}  // namespace paceline::verdict
