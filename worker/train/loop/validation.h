#pragma once

#include <optional>

#include "worker/train/input/feed.h"
#include "worker/train/model/model.h"

namespace paceline {

// Scores the model on `share` of the validation set, `batch` samples at a time. Gives up and
// returns nothing if the job is asked to stop.
std::optional<Score> score_validation(Model& model, Feed& feed, Range share, int batch,
                                      KVStore& store);

}  // namespace paceline
