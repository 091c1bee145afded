#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "worker/nn/networks.h"
#include "worker/plan/cost_model.h"

namespace paceline {

// A job at any number of workers.
struct Scenario {
  // What a run did, beside what the model says of that same job.
  struct Check {
    int workers = 0;
    double measured = 0;  // samples a second
    double modelled = 0;
  };

  std::string subject;           // such as "resnet50"
  std::string unit = "samples";  // or "steps", for a program that reports no samples
  bool paced = false;
  ModelledJob job;                    // its counts of workers and servers mean nothing
  std::optional<int> shared_servers;  // none: one on each host with a worker
  int dedicated_servers = 0;
  bool link_assumed = false;
  double link_bytes_seen = 0;  // a second, in a run whose links were never the limit
  std::optional<Check> check;

  ModelledJob at(int workers) const;
};

// Throws UsageError as build_network does.
std::vector<LayerCost> layers_of(const NetworkOptions& network);

// From summary.json and, if it is there, model.json. Throws Error if the run measured too little.
Scenario read_run(const std::filesystem::path& directory);

}  // namespace paceline
