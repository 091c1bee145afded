#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "worker/data/dataset/dataset.h"
#include "worker/train/config/settings.h"

namespace paceline {

// Such as "100 images, labels 1a2b3c4d; shorter side to 256, centre crop".
std::string describe_input(const Dataset& data, const Augmentation& augmentation);

// An object with the input's part of model.json. `class_names` may be none.
std::string describe_input_json(const Settings& settings, std::vector<std::string> class_names,
                                int label_offset);

// Those in a model.json. None if it has none, or cannot be read.
std::vector<std::string> class_names_of_model(const std::filesystem::path& path);

}  // namespace paceline
