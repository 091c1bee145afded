#pragma once

#include <filesystem>
#include <vector>

#include "common/base/random.h"
#include "tests/worker/data/sample_files.h"

namespace paceline::test {

inline constexpr int kToyClasses = 4;

// A noisy image whose class is the quarter in which it is brighter.
inline Bytes toy_image(ImageShape shape, int label, Random& random) {
  Bytes pixels;
  for (int y = 0; y < shape.height; ++y) {
    for (int x = 0; x < shape.width * shape.channels; ++x) {
      const int quarter = 2 * (2 * y / shape.height) + 2 * x / (shape.width * shape.channels);
      pixels.push_back(static_cast<std::uint8_t>(random.below(180) + (quarter == label ? 60 : 0)));
    }
  }
  return pixels;
}

// `count` grey 12x12 images, sorted by class, as IDX files in `folder`. Returns the images' path.
inline std::filesystem::path write_toy_idx(const std::filesystem::path& folder, int count) {
  constexpr ImageShape kShape{1, 12, 12};
  Random random(count);
  Bytes pixels;
  Bytes labels;
  for (int i = 0; i < count; ++i) {
    labels.push_back(static_cast<std::uint8_t>(i * kToyClasses / count));
    const Bytes image = toy_image(kShape, labels.back(), random);
    pixels.insert(pixels.end(), image.begin(), image.end());
  }
  auto path = folder / ("toy" + std::to_string(count) + "-images-idx3-ubyte");
  write_idx(path, kShape, pixels, labels);
  return path;
}

// `count` colour JPEGs as RecordIO in `folder`. Every seventh is many times as large as the rest.
inline std::filesystem::path write_toy_recordio(const std::filesystem::path& folder, int count) {
  Random random(count);
  std::vector<ImageRecord> records;
  for (int i = 0; i < count; ++i) {
    const ImageShape shape = i % 7 == 0 ? ImageShape{3, 200, 260} : ImageShape{3, 40, 30 + i % 20};
    const int label = i % kToyClasses;
    records.push_back(
        {static_cast<float>(label), encode_jpeg(shape, toy_image(shape, label, random))});
  }
  auto path = folder / ("toy" + std::to_string(count) + ".rec");
  write_recordio(path, records);
  return path;
}

}  // namespace paceline::test
