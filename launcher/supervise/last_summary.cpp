#include "launcher/supervise/last_summary.h"

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/files/atomic_file.h"
#include "common/program/console.h"
#include "common/run/run_directory.h"
#include "launcher/process/child.h"

namespace paceline {

namespace fs = std::filesystem;

void write_last_summary(const fs::path& directory, const std::string& error, const JobPlan& plan) {
  const fs::path file = directory / kSummaryFile;
  std::error_code absent;
  if (plan.restarts > 0 && !fs::exists(file, absent))
    fs::copy_file(directory / kLastAttemptFile, file, absent);
  try {
    record_failure(directory, error, plan.config.workers, plan.config.servers);
    Json summary = read_json(file);
    if (summary.is_object() && summary["restarts"] != plan.restarts) {
      summary["restarts"] = plan.restarts;
      write_file_atomically(file, to_text(summary, 2));
    }
  } catch (const Error& failure) {
    warn(failure.what());
  }
}

void set_summary_aside(const fs::path& directory, const std::string& error, const JobPlan& plan) {
  write_last_summary(directory, error, plan);
  std::error_code absent;
  fs::rename(directory / kSummaryFile, directory / kLastAttemptFile, absent);
}

void redraw_report(const fs::path& directory, Seconds timeout) {
  try {
    output_of({find_program("paceline-report"), {"--quiet", fs::absolute(directory)}}, timeout);
  } catch (const Error&) {
    // The cause of the failure matters more, and `paceline report` can be run again.
  }
}

}  // namespace paceline
