#pragma once

// report.html: one page that works offline, made from the files of a run directory.

#include <filesystem>
#include <string>

namespace paceline {

namespace report {

struct RunRecord;

std::string run_page(const RunRecord& run);

}  // namespace report

// Writes the directory's report.html. A failure is a warning: the run's results stand without it.
void write_report_or_warn(const std::filesystem::path& directory);

}  // namespace paceline
