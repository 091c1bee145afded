#pragma once

// What a run's files say, in bounded memory. Figures that they do not give are kUnknown.

#include <array>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "scheduler/report/json_view.h"
#include "scheduler/report/series.h"

namespace paceline::report {

// Where a worker's time can go.
struct BottleneckLabel {
  const char* name;   // in the files
  const char* label;  // of that part of a step
  const char* limit;  // of a job that it holds back
};

inline constexpr std::array<BottleneckLabel, 8> kBottlenecks{{
    {"compute", "Computing", "Compute-bound"},
    {"copies", "Copies and reduction", "Limited by device copies"},
    {"read", "Waiting for reads", "Limited by reading"},
    {"decode", "Waiting for decoding", "Limited by decoding"},
    {"network", "Waiting for the network", "Limited by the network"},
    {"server", "Waiting for a server", "Limited by a server"},
    {"checkpoint", "Waiting for a checkpoint", "Held up by checkpoints"},
    {"straggler", "Waiting for a slower worker", "Held back by a slow worker"},
}};

// Seconds, in the order of kBottlenecks.
using TimeByBottleneck = std::array<double, kBottlenecks.size()>;

double total_of(const TimeByBottleneck& time);

// The index into kBottlenecks, or its size for a name that is none of them.
std::size_t find_label(std::string_view name);

struct WorkerUse {
  int rank = 0;
  std::string host;
  bool present = true;
  double steps = kUnknown;
  double samples = kUnknown;
  TimeByBottleneck time{};
  double bytes_sent = kUnknown;
  double bytes_received = kUnknown;
};

struct ServerUse {
  std::string host;
  double bytes_held = kUnknown;
  double chunks = kUnknown;
  double busy = kUnknown;  // a fraction of the time
  double bytes_sent = kUnknown;
  double bytes_received = kUnknown;
  double bytes_shared = kUnknown;
};

struct LinkUse {
  std::string host;
  double sent_per_step = kUnknown;
  double received_per_step = kUnknown;
  double busy = kUnknown;
  double bits_per_second = kUnknown;
  bool loopback = false;
};

struct KeyPlace {
  std::string name;
  double bytes = 0;
  std::vector<double> bytes_by_server;
};

struct TableUse {
  std::string name;
  double width = kUnknown;
  double most_rows = kUnknown;  // unless it grows
  double memory_limit = kUnknown;
  double rows = kUnknown;
  double bytes = kUnknown;
  double waiting = kUnknown;
  double evictions = kUnknown;
  double fetched_per_step = kUnknown;
  double pushed_per_step = kUnknown;
  double bytes_per_step = kUnknown;
};

struct Finding {
  struct Remedy {
    std::string text;
    double expected_rate = kUnknown;
  };

  std::string cause;
  std::string headline;
  std::string evidence;
  std::vector<Remedy> remedies;
  std::vector<int> workers;  // that it names
};

struct VerdictText {
  std::string bottleneck;  // empty: there is no verdict
  double rate = kUnknown;
  std::vector<Finding> findings;
  std::vector<std::string> notes;
};

// Such as a checkpoint, or the loss of a worker.
struct RunEvent {
  std::uint64_t order = 0;
  std::string kind;
  double seconds = kUnknown;
  double step = kUnknown;
  std::string text;
};

// The latest of a list that may be of any length.
template <typename Item>
struct Latest {
  static constexpr std::size_t kMost = 60;

  void add(Item item) {
    ++count;
    if (items.size() == kMost) items.pop_front();
    items.push_back(std::move(item));
  }

  std::deque<Item> items;
  std::uint64_t count = 0;
};

// By the metric's name, such as "loss".
using Curves = std::map<std::string, Series>;

// An empty one if there is no such metric.
const Series& curve(const Curves& curves, const std::string& name);

struct RunRecord {
  enum class State : std::uint8_t { kRunning, kCrashed, kStopped, kFailed, kFinished };

  // Takes one line of metrics.jsonl. Ignores events that it does not know.
  void add_event(const JsonView& line);
  void add_summary(const JsonView& summary);

  // Empty if there is none.
  std::string setting(std::string_view name) const;
  // Over all workers.
  TimeByBottleneck time() const;

  std::filesystem::path directory;
  State state = State::kRunning;
  std::string error;
  std::string restart_cause;  // of the last one
  std::string mode;
  double local_steps = 0;
  bool paced = false;
  bool resumed = false;
  double workers = kUnknown;
  double servers = kUnknown;
  double began = kUnknown;      // in seconds since 1970
  double unix_time = kUnknown;  // of second 0, as if the run had never paused
  double seconds = kUnknown;
  double steps = 0;
  double total_steps = kUnknown;
  double epoch = kUnknown;
  double samples = kUnknown;
  double samples_per_second = kUnknown;
  double step_seconds = kUnknown;
  double learning_rate = kUnknown;
  double restarts = 0;
  double skipped_samples = 0;
  double mean_staleness = kUnknown;
  std::vector<std::pair<std::string, std::string>> settings;
  std::vector<std::string> class_names;

  VerdictText verdict;
  std::vector<WorkerUse> worker_use;
  std::map<int, ServerUse> server_use;  // by rank
  std::vector<LinkUse> link_use;
  std::vector<KeyPlace> keys;  // the largest, largest first
  double key_count = kUnknown;
  std::vector<TableUse> tables;

  Series throughput;            // over the windows of the log
  Series accounted_throughput;  // between accounts, for runs that log few windows
  Curves training;
  Curves validation;
  Latest<RunEvent> changes;  // of members or of the verdict, and restarts
  Latest<RunEvent> checkpoints;
  Latest<std::pair<std::string, std::string>> skipped;  // place and reason
  std::uint64_t unreadable_lines = 0;
};

// The metrics of a line of training or validation, without its other fields.
std::vector<std::pair<std::string, double>> metrics_of(const JsonView& line);

}  // namespace paceline::report
