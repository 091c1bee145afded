#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "scheduler/record/metrics.h"

namespace paceline {

// Where the log is in its epoch, so that a resumed run prints the lines that it would have.
struct LogPosition {
  std::optional<std::uint64_t> epoch;  // of the last step
  std::uint64_t batch = 0;             // that step's number within it
  MetricSums window;                   // of the steps since the last speed line
};

// What a run's log and summary need, to go on from a checkpoint as if nothing had happened.
struct RunHistory {
  RunProgress progress;
  LogPosition log;
  double seconds = 0;
  std::uint64_t metrics_bytes = 0;  // the length of metrics.jsonl
};

std::string format_history(const RunHistory& history);

// Throws Error.
RunHistory parse_history(const std::string& text);

}  // namespace paceline
