#include "scheduler/report/report.h"

#include <fmt/core.h>

#include "scheduler/report/figures.h"
#include "scheduler/report/sections.h"

namespace paceline::report {

std::string run_page(const RunRecord& run) {
  Html body;
  for (const auto part : {heading, verdict_section, headline_figures, breakdown_section,
                          throughput_section, learning_section, link_section, placement_section,
                          tables_section, events_section, skipped_section, settings_section}) {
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

}  // namespace paceline::report
