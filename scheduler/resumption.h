#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/files/host_resources.h"
#include "common/program/checkpoint_options.h"
#include "scheduler/checkpoint/checkpoint.h"
#include "scheduler/record/run_history.h"

namespace paceline {

// The checkpoint that a job goes on from.
struct Resumption {
  std::filesystem::path path;
  Checkpoint checkpoint;
  RunHistory history;
  std::vector<std::string> warnings;  // of newer ones that were damaged
};

// Reads the newest good checkpoint that `resume`, the value of --resume, stands for; a job that
// was `restarted` prefers its own. Then brings the run `directory` back to that moment. Returns
// nothing if the job starts from the beginning. Throws CannotResume, also for a checkpoint that is
// larger than `free_memory`.
std::optional<Resumption> prepare_resumption(const std::filesystem::path& directory,
                                             const std::string& resume, bool restarted,
                                             std::uint64_t free_memory = available_memory());

// `options`, with the resumed run's where they are not given.
CheckpointOptions with_habits_of(const Resumption& resumption, CheckpointOptions options);

}  // namespace paceline
