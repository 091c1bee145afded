#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace paceline {

inline constexpr int kMaxWorkers = 4096;
inline constexpr int kMaxServers = 1024;
inline constexpr std::uint16_t kDefaultSchedulerPort = 9091;

// How a worker or a server finds its job.
struct MemberConfig {
  std::string scheduler_host;  // empty: there is no job
  std::uint16_t scheduler_port = kDefaultSchedulerPort;
  int rank = -1;    // negative: the scheduler chooses
  int workers = 0;  // the size of job to expect; zero: any
  int servers = 0;
  std::chrono::duration<double> start_timeout{300};  // for the scheduler's first answer
  std::string secret;                                // the job's; empty if it has none

  // From DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT, DMLC_NUM_WORKER, DMLC_NUM_SERVER, PACELINE_RANK,
  // and PACELINE_SECRET or PACELINE_SECRET_FILE. Throws UsageError for a value that makes no sense.
  static MemberConfig from_environment();

  // Takes "host", "host:port" or "[address]:port". Throws UsageError.
  void set_scheduler(const std::string& address);
};

// How many steps a worker takes between two exchanges of a weight, as `--local-steps` asks.
inline constexpr const char* kLocalStepsVariable = "PACELINE_LOCAL_STEPS";
inline constexpr int kMostLocalSteps = 1'000'000;

// The launcher's name for the host that a member runs on.
inline constexpr const char* kHostVariable = "PACELINE_HOST";
// The launcher's number for this start of a member.
inline constexpr const char* kProcessVariable = "PACELINE_PROCESS";

// The launcher shows a worker all GPUs of its host, as a PyTorch script expects, and lists the
// worker's own here. A C++ program hides the others as it is loaded, so that its own count from 0.
// The Python package removes this variable first.
inline constexpr const char* kOwnGpusVariable = "PACELINE_OWN_GPUS";

// The value of an environment variable, or "" if it is not set.
std::string environment_variable(const char* name);

// The same as a whole number, or `otherwise`. Throws UsageError if it is not one within the bounds.
int number_variable(const char* name, int lowest, int highest, int otherwise);

}  // namespace paceline
