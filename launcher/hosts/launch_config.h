#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/net/endpoint.h"
#include "common/program/checkpoint_options.h"

namespace paceline {

using Variables = std::map<std::string, std::string>;

inline constexpr const char* kNodesLauncher = "nodes";
inline constexpr int kBothStreams = 3;

// What `paceline run` was asked to do on one node. As under torchrun, each has its own command,
// environment and working directory.
struct Node {
  std::string name;
  std::string address;
  int workers = 0;
  std::vector<std::string> command;
  Variables variables;    // for its workers, before the job's
  Variables environment;  // in place of what the launcher would forward of its own
  // By local rank, what is logged and not shown: 1 for standard output, 2 for standard error.
  std::vector<int> hidden_streams;
};

// What the flags of `paceline launch` ask for.
struct LaunchConfig {
  int workers = 0;
  int servers = 0;  // zero: one for each host in use, or on this machine alone, for each worker
  std::vector<std::string> command;
  Variables worker_variables;
  Variables server_variables;
  // Workers find these among their variables.
  bool observe = false;
  std::string wire_dtype;  // empty: the command's choice
  int local_steps = 0;     // zero: likewise

  std::string launcher = "local";  // one of remote/launchers.cpp
  std::string host_file;
  std::vector<std::string> ssh_command;  // empty: ssh
  std::string sync_directory;            // absolute
  std::string interface;
  std::uint16_t port = 0;  // the first of the job's; zero: any
  std::string secret_file;
  std::string secret;  // empty: a new one
  bool encrypt = true;

  std::string out;  // empty: a new directory under runs/
  bool overwrite = false;
  double timeout = 30;       // seconds
  double start_timeout = 0;  // zero: the same
  std::optional<double> step_timeout;
  bool print_placement = false;
  bool dry_run = false;
  bool bare = false;  // shows only the workers' output, without labels

  CheckpointOptions checkpoints;
  int max_restarts = 0;
  int min_workers = 0;  // zero: the job needs all of its workers
  std::optional<double> rejoin_timeout;
  std::optional<int> replicas;  // of each shard, beside its primary

  bool trace = false;
  std::optional<int> metrics_port;
  std::string metrics_host;

  std::string join;           // the run directory of a job to add workers to
  Endpoint joined_scheduler;  // that job's, once its launcher has told

  // Under `paceline run`.
  std::vector<Node> nodes;  // by rank
  Endpoint rendezvous;
  std::string rendezvous_secret;
  Seconds join_timeout{600};  // for the nodes to come, and for a lost one to be replaced

  bool is_local() const { return launcher == "local"; }
  bool uses_ssh() const { return launcher == "ssh"; }
  bool joins() const { return !join.empty(); }
  bool wants_backups() const { return replicas.value_or(min_workers > 0 ? 1 : 0) > 0; }
  // Once the servers are placed: whether the job can go on without one.
  bool has_backups() const { return wants_backups() && servers > 1; }
  // Any other command may be a script.
  bool runs_trainer() const {
    return std::ranges::any_of(command, [](const std::filesystem::path& word) {
      return word.filename() == "paceline-worker";
    });
  }
  bool takes_local_steps() const {
    return local_steps > 0 || std::ranges::any_of(command, [](const std::string& word) {
             return word == "--local-steps" || word.starts_with("--local-steps=");
           });
  }
  // A script may prepare its data for hours, or never join. Our own trainer joins at once.
  bool awaits_workers() const { return !runs_trainer() && start_timeout == 0; }
  double time_to_start() const { return start_timeout > 0 ? start_timeout : timeout; }
};

}  // namespace paceline
