#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "worker/data/dataset/dataset.h"
#include "worker/data/formats/file_scan.h"

namespace paceline {

// Tells whether a file or a folder is still as it was.
struct Stamp {
  std::int64_t size = -1;  // -1: it is not there
  std::int64_t modified_ns = 0;
  std::int64_t changed_ns = 0;

  static Stamp of(const std::filesystem::path& path);
  bool operator==(const Stamp&) const = default;
};

// Where the samples of a data set are, and their labels: all that takes long to find out.
struct SampleIndex {
  // A record file, or a folder. It has the samples from the end of the one before up to its own.
  struct Segment {
    std::uint64_t root = 0;  // which of the data set's paths it is, or lies under
    std::string below;       // the way from there
    Stamp stamp;             // from before it was read
    std::uint64_t end = 0;
    std::vector<Gap> gaps;
  };

  std::vector<Segment> segments;
  std::vector<std::uint64_t> offsets;  // in a sample's record file, or of its name in `names`
  std::vector<std::int32_t> labels;
  std::string names;  // of image files, each ended by a zero byte
  std::vector<std::string> class_names;
  UnusedFiles unused;
  std::vector<DamagedSample> damaged;  // of class folders; record files have gaps
  std::vector<std::string> warnings;
  std::uint64_t unlisted = 0;  // records that the given .idx files pass over

  std::size_t segment_of(std::uint64_t sample) const {
    return std::ranges::upper_bound(segments, sample, {}, &Segment::end) - segments.begin();
  }
};

inline std::filesystem::path path_of(const SampleIndex::Segment& segment,
                                     const std::vector<std::filesystem::path>& roots) {
  return segment.below.empty() ? roots[segment.root] : roots[segment.root] / segment.below;
}

// For an index of class folders.
inline std::filesystem::path image_path(const SampleIndex& index, std::uint64_t sample,
                                        const std::vector<std::filesystem::path>& roots) {
  return path_of(index.segments[index.segment_of(sample)], roots) /
         &index.names[index.offsets[sample]];
}

}  // namespace paceline
