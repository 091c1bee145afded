#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "scheduler/report/run_record.h"

namespace paceline::report {

// Calls `take` with each line of the directory's metrics.jsonl, if it has one. Returns how many
// were not JSON objects, apart from a last one that is unfinished.
std::uint64_t read_events(const std::filesystem::path& directory,
                          const std::function<void(const JsonView&)>& take);

// Throws Error if `directory` holds no run.
RunRecord read_run(const std::filesystem::path& directory);

}  // namespace paceline::report
