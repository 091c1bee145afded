#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace paceline {

// Numbered labels were often made from class folders, and a list such as `cat/1.jpg 0` still shows
// which. This gives the folder of each label of `sources`: label files, or .rec files with im2rec's
// .lst beside them. It is empty unless labels and folders go one to one.
std::map<std::int32_t, std::string> folders_of_labels(
    const std::vector<std::filesystem::path>& sources);

}  // namespace paceline
