#pragma once

#include <memory>

#include "worker/data/dataset/dataset.h"

namespace paceline {

// `data` under the source's label offset, and in the numbers of the source's classes:
//
// - Names meet names by their text, or else whatever their case, Unicode form and leading zeros.
// - Numbers whose list shows their class folders are matched by the names of those.
// - Names that are all numbers meet numbers by value.
// - Other names meet numbers by their places, if the counts of classes leave no doubt.
//
// The result has names only where both sides, or the data alone, set the classes by name. No sound
// sample is left out: throws Error for a class that finds no match.
std::unique_ptr<Dataset> relabel(std::unique_ptr<Dataset> data, const DataSource& source);

}  // namespace paceline
