#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace paceline {

// A line of MXNet's .lst file: a key, one label or more, and a path.
struct ListedImage {
  std::uint64_t key = 0;
  std::vector<float> labels;  // the first is a class
  std::string path;
};

// The lines in order, and never none. Throws Error, with the line, for one that is malformed, that
// repeats a key, or whose class float32 cannot hold.
std::vector<ListedImage> read_image_list(const std::filesystem::path& path);

}  // namespace paceline
