#pragma once

// A period's accounts, as the time that each part of the job takes in one step. In async mode a
// step here is one step of every worker. Durations are seconds, and bytes are per step.

#include <optional>
#include <string>
#include <vector>

#include "scheduler/verdict/bottleneck.h"
#include "scheduler/verdict/job_accounts.h"

namespace paceline::verdict {

// How long a loader needs for a batch, whether or not the devices wait for it.
struct InputLoad {
  double whole = 0;
  double read = 0;     // on account of reads alone
  double decode = 0;   // and of decoding alone
  double working = 0;  // processor time, summed over the threads
  double blocked = 0;  // by reads, likewise
  double bytes = 0;
  wire::InputAccount loader;  // what it is
};

struct WorkerLoad {
  int rank = 0;
  std::string host;
  double steps = 0;  // in the period
  double batch = 0;  // if the program counts no samples, its share of a step
  double step = 0;
  ByBottleneck parts;  // of the step
  std::optional<InputLoad> input;

  double compute() const { return parts[kCompute]; }
  double devices() const { return parts[kCompute] + parts[kCopies]; }
  double input_wait() const { return parts[kRead] + parts[kDecode]; }
  double own() const { return devices() + input_wait() + parts[kCheckpoint]; }
  double exchange() const { return parts[kNetwork] + parts[kServer]; }
};

struct ServerLoad {
  int rank = 0;
  std::string host;
  double busy = 0;  // at work, or kept from it
  double working = 0;
  int cores = 0;
};

// One host's link, or its loopback if members there use TCP among themselves.
struct LinkLoad {
  std::string host;
  bool loopback = false;
  std::vector<int> workers;  // behind it
  std::vector<int> servers;
  double sent = 0;
  double received = 0;
  double rows = 0;          // of both, the bytes of tables and sparse gradients
  double busy = 0;          // for which it held up the fuller direction
  double metered = 0;       // of that; the rest is inferred from the workers' waits
  double typical_busy = 0;  // of its connections

  double bytes() const { return sent > received ? sent : received; }
  double row_share() const { return rows > 0 ? rows / (sent + received) : 0; }
};

// Of all the members behind one link.
struct EncryptionLoad {
  std::string host;
  double working = 0;  // processor time
  double cores = 1;
  bool outdated = false;  // a current OpenSSL would be much faster

  // However fast the link is.
  double least_time() const { return working / cores; }
};

struct Breakdown {
  std::vector<WorkerLoad> workers;  // none if the period has no steps
  std::vector<ServerLoad> servers;
  std::vector<LinkLoad> links;  // first the one that most likely sets the pace
  EncryptionLoad encryption;    // where it takes the longest
  bool counts_samples = false;
  double step = 0;
  double rate = 0;  // samples a second
  // The traffic with all servers of one worker, or of those that reduce together, were it all to go
  // over TCP. Zero if none does. It leaves out rows.
  double push_bytes = 0;
  double reply_bytes = 0;
  // The rows of one worker, which always go over TCP.
  double row_push_bytes = 0;
  double row_reply_bytes = 0;

  bool has_rows() const { return row_push_bytes + row_reply_bytes > 0; }
  double link_time() const;    // of the slowest
  double server_time() const;  // likewise
  // That of the middle worker; of the faster, if two are in the middle.
  double typical_compute() const;
};

Breakdown break_down(const Period& period, const JobOutline& job);

// How many of the job's steps a server's sums cover. `breakdown` has its workers.
double steps_served(const ServerSums& sums, const JobOutline& job, const Breakdown& breakdown);

// The part of that which fills in the links and the bytes, once there are workers and servers.
void add_link_loads(const Period& period, const JobOutline& job, Breakdown& breakdown);

}  // namespace paceline::verdict
