#pragma once

#include <optional>

#include "worker/data/loader/loader.h"
#include "worker/input_usage.h"

namespace paceline {

// Packs and caches a few of the data set's images in memory, and times each form under these
// options. It takes about as long as loading 30 images. None for raw images, or if all
// that it tries are damaged.
std::optional<InputTrial> try_other_forms(const Dataset& dataset, const LoaderOptions& options);

}  // namespace paceline
