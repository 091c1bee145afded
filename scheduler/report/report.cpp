#include "scheduler/report/report.h"

#include "common/base/error.h"
#include "common/files/atomic_file.h"
#include "common/program/console.h"
#include "common/run/run_directory.h"
#include "scheduler/report/figures.h"
#include "scheduler/report/run_reader.h"
#include "scheduler/report/sections.h"

namespace paceline {

std::string report::run_page(const RunRecord& run) {
  Html body;
  for (const auto part : {heading, verdict_section, headline_figures, breakdown_section,
                          throughput_section, learning_section, link_section, placement_section,
                          events_section, skipped_section, settings_section}) {
    body += part(run);
  }
  std::string remark;
  if (run.state == RunRecord::State::kRunning) {
    remark = " The job was still running; paceline report brings this page up to date.";
  }
  if (run.unreadable_lines > 0) {
    remark += fmt::format(" {} of metrics.jsonl could not be read.",
                          counted(static_cast<double>(run.unreadable_lines), "line"));
  }
  body += html("<footer>Made from the files in {}.{}</footer>\n", {run.directory.string(), remark});
  return document(run_name(run) + " · Paceline", body);
}

void write_report_or_warn(const std::filesystem::path& directory) {
  try {
    write_file_atomically(directory / kReportFile, report::run_page(report::read_run(directory)));
  } catch (const std::exception& error) {
    warn("the run has no report: " + explain(error));
  }
}

}  // namespace paceline
