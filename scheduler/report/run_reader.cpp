#include "scheduler/report/run_reader.h"

#include <cmath>
#include <fstream>
#include <memory>

#include "common/base/error.h"
#include "common/files/small_file.h"
#include "common/program/console.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"

namespace paceline::report {
namespace {

namespace fs = std::filesystem;

// Of one line or one file. The accounts of 1,024 workers and as many servers take about 1 MB.
constexpr std::size_t kLongestDocument = 64 << 20;

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

JsonView read_json(const fs::path& path) {
  if (!is_file(path)) return {};
  return JsonView::parse(read_small_file(path, kLongestDocument, "a run's file"));
}

bool is_running(const fs::path& directory) {
  if (is_claimed(directory)) return true;
  std::error_code error;
  const auto written = fs::last_write_time(find_run_file(directory, kStatusFile), error);
  return !error && fs::file_time_type::clock::now() - written < std::chrono::seconds(5);
}

double mean_of(const Series& series) {
  // Windows hold equal numbers of samples, so it is their durations that add up.
  double points = 0;
  double time = 0;
  for (const Series::Stretch& stretch : series.stretches()) {
    points += static_cast<double>(stretch.points);
    time += static_cast<double>(stretch.points) / stretch.mean;
  }
  return time > 0 ? points / time : kUnknown;
}

}  // namespace

std::uint64_t read_events(const fs::path& directory,
                          const std::function<void(const JsonView&)>& take) {
  const fs::path path = find_run_file(directory, kMetricsFile);
  if (!is_file(path)) return 0;
  std::ifstream file(path, std::ios::binary);
  if (!file) fail_errno("cannot read {}", printable(path.string()));
  std::uint64_t unreadable = 0;
  // Only the pages that a line fills are ever touched.
  const auto buffer = std::make_unique_for_overwrite<char[]>(kLongestDocument);
  while (file.peek() != EOF) {
    if (!file.getline(buffer.get(), kLongestDocument)) {
      if (file.bad()) break;
      file.clear();
      file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
      ++unreadable;
      continue;
    }
    const auto length = static_cast<std::size_t>(file.gcount()) - (file.eof() ? 0 : 1);
    if (const JsonView line = JsonView::parse({buffer.get(), length}); line.is_object()) {
      // A script may have added lines of its own.
      if (line["event"].exists()) take(line);
    } else if (!file.eof() && length > 0) {
      ++unreadable;
    }
  }
  if (file.bad()) fail_errno("cannot read {}", printable(path.string()));
  return unreadable;
}

RunRecord read_run(const fs::path& directory) {
  std::error_code error;
  if (!fs::is_directory(directory, error)) {
    fail("{} is not a run directory: {}", printable(directory.string()),
         error ? error.message() : "it is a file");
  }
  const auto summary_file = [&] { return find_run_file(directory, kSummaryFile); };
  if (!is_running(directory) && !is_file(find_run_file(directory, kMetricsFile)) &&
      !is_file(summary_file())) {
    fail("{} is not a run directory: it has no {} and no {}", printable(directory.string()),
         kMetricsFile, kSummaryFile);
  }
  // In this order, so that a job which ends meanwhile is neither called crashed nor cut short.
  const bool running = !is_file(summary_file()) && is_running(directory);
  const JsonView summary = read_json(summary_file());
  RunRecord run{.directory = directory};
  run.unreadable_lines = read_events(directory, [&](const JsonView& line) { run.add_event(line); });
  if (summary.is_object()) {
    run.add_summary(summary);
  } else {
    run.state = running ? RunRecord::State::kRunning : RunRecord::State::kCrashed;
    // Older releases describe a job nowhere else before it ends.
    const JsonView status = read_json(find_run_file(directory, kStatusFile));
    if (std::isnan(run.workers)) run.workers = status["workers"].number();
    if (std::isnan(run.servers)) run.servers = status["servers"].number();
    if (run.mode.empty()) run.mode = status["mode"].text();
  }
  if (run.restarts > 0) {
    run.restart_cause = read_json(log_folder(directory) / kLastAttemptFile)["error"].text();
  }
  if (std::isnan(run.samples_per_second)) run.samples_per_second = mean_of(run.throughput);
  // Until a run succeeds, the model may be that of an earlier one.
  if (run.state == RunRecord::State::kFinished) {
    for (const JsonView& name :
         read_json(find_run_file(directory, kModelFile))["class_names"].items()) {
      run.class_names.push_back(name.text());
    }
  }
  return run;
}

}  // namespace paceline::report
