#pragma once

#include <filesystem>

namespace paceline {

// The file of weights that `folder` stands for, which is a checkpoint or a run directory: a run's
// final model, or if it has none, its newest checkpoint. That holds also while a new run with
// --overwrite begins there. Throws Error if there are no weights, or if those are damaged.
std::filesystem::path weights_of_run(const std::filesystem::path& folder);

}  // namespace paceline
