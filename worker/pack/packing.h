#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>

#include "worker/data/augment/image_packer.h"
#include "worker/data/dataset/dataset.h"

namespace paceline {

struct PackOptions {
  std::string source;                 // any data set
  std::filesystem::path output;       // the .rec; empty: only decode, to find damage
  std::filesystem::path root;         // of a label file's relative paths; empty: it is looked for
  std::filesystem::path class_names;  // a file that numbers the classes, or empty
  Split split = Split::kTraining;
  std::optional<int> label_index;  // which label is the class, where records have several
  ImageOptions image;
  std::optional<bool> shuffle;  // by default all but a label file
  bool all_labels = false;      // of a line in a .lst, which may otherwise have only one
  bool overwrite = false;
  int threads = 1;
  std::optional<std::uint64_t> max_bad_samples;
};

// Called on the thread that packs. Each may throw, to give up.
struct PackObserver {
  Progress progress;
  std::function<void(const std::string& text)> warn;
};

struct PackResult {
  std::uint64_t images = 0;
  std::uint64_t skipped = 0;
  std::uint64_t bytes = 0;
  int classes = 0;
  UnusedFiles unused;
};

// Writes the .rec and beside it a .idx, and a .classes if the classes have names. The bytes do not
// depend on the threads. Throws Error, and then has replaced no file.
PackResult pack(const PackOptions& options, const PackObserver& observer);

}  // namespace paceline
