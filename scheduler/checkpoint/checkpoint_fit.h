#pragma once

// How a job differs from the one that took a checkpoint.

#include <string>
#include <vector>

#include "common/run/checkpoint_manifest.h"

namespace paceline {

// The first difference between two texts of model.json, or "" if there is none.
std::string model_difference(const std::string& saved, const std::string& current);

// A sentence for each setting that has another value, or that only one of them has.
std::vector<std::string> changed_settings(const NamedValues& saved, const NamedValues& current);

}  // namespace paceline
