#pragma once

// Text files that give image files their classes: lines of a path and a label, CSV with a header,
// Tiny ImageNet's annotations, and im2rec's .lst.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/files/input_file.h"
#include "worker/data/formats/label_table.h"

namespace paceline {

struct ListedImage {
  std::uint64_t line = 0;
  std::string path;                // as written: it may lack its ending
  std::int32_t label = 0;          // in [0, kLabelLimit)
  std::vector<float> more_labels;  // of a .lst
  std::uint64_t key = 0;           // of a .lst, or else the number of the row; they differ
  std::optional<Subset> subset;    // all rows have one, or none
};

struct LabelFile {
  std::vector<ListedImage> images;  // never none
  // By label. Names alone are numbered in the order of their bytes, as class folders are. None if
  // the labels are only numbers.
  std::vector<std::string> class_names;
  bool has_keys = false;  // as a .lst has
};

// Throws Error, with the line if there is one, for what is malformed or could be read in two ways.
LabelFile read_label_file(const InputFile& file);

bool named_like_label_file(const std::filesystem::path& path);

}  // namespace paceline
