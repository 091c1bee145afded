#pragma once

// What other shares of the batch would do for a sync job.

#include <optional>
#include <string>

#include "scheduler/verdict/explanation.h"

namespace paceline::verdict {

// Shares that follow the workers' speeds, or room for them in a job whose memory holds them back.
// None if the program cannot balance, or would gain little.
std::optional<Option> better_shares(const Facts& facts);

// For a balanced job that still waits for `slow`, whose finding has its workers and its evidence.
void explain_balanced_straggler(const Facts& facts, Explanation& slow);

// For a job whose typical worker is its slowest, so that only a few fast ones wait.
std::optional<std::string> note_on_fast_workers(const Breakdown& breakdown, const JobOutline& job);

}  // namespace paceline::verdict
