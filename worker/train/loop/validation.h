#pragma once

#include <optional>

#include "worker/train/input/feed.h"
#include "worker/train/model/model.h"

namespace paceline {

// Scores the model on `share` of the validation set, `batch` samples at a time. Gives up and
// returns nothing if the job is asked to stop.
std::optional<Score> score_validation(Model& model, Feed& feed, Range share, int batch,
                                      KVStore& store);

// Collective, with each worker's result for its `share`. If images were skipped, says by how much
// they could lower the accuracy, and if `limits_skipped`, throws Error for more than a few. Also
// throws for a loss that is not finite.
void review_validation(const std::optional<Score>& score, Range share, const Feeds& feeds,
                       bool limits_skipped, KVStore& store);

}  // namespace paceline
