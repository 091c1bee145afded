#pragma once

// Several runs on one curve of throughput against size.

#include <filesystem>
#include <string>
#include <vector>

#include "scheduler/report/run_record.h"

namespace paceline::report {

// What a comparison keeps of a run.
struct ScalingPoint {
  explicit ScalingPoint(const RunRecord& run);

  std::filesystem::path directory;
  std::string name;
  std::string workload;  // the network and the kind of device; runs compare only within one
  std::string remark;    // such as "async, failed"
  bool paced = false;
  double workers = kUnknown;
  double servers = kUnknown;
  double devices = kUnknown;  // over the job
  double rate = kUnknown;     // samples/s
  double efficiency = kUnknown;
  std::string bottleneck;
  TimeByBottleneck time{};
};

// Sorts by workload and size, and sets each efficiency: the run's rate for each device, over that
// of the smallest run of its workload, or of the fastest among those.
void compare(std::vector<ScalingPoint>& points);

// Of points that were compared. The page links to each run's report, from `folder`.
std::string scaling_page(const std::vector<ScalingPoint>& points,
                         const std::filesystem::path& folder);

// The same as lines for a terminal.
std::string scaling_table(const std::vector<ScalingPoint>& points);

}  // namespace paceline::report
