#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "worker/data/dataset/dataset.h"
#include "worker/data/formats/file_scan.h"

namespace paceline {

using FileTask = std::function<void(std::size_t file, ScanMeter& meter)>;

// Runs `task` for files of these sizes, several at a time, and reports to `progress`, if there is
// one. It throws what the first file in order that fails has thrown.
void run_file_tasks(std::span<const std::uint64_t> sizes, const FileTask& task,
                    std::string_view activity, const Progress& progress);

}  // namespace paceline
