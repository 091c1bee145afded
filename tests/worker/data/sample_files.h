#pragma once

// Writers of small data sets for tests.

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "worker/image_shape.h"

namespace paceline::test {

using Bytes = std::vector<std::uint8_t>;

Bytes read_bytes(const std::filesystem::path& path);

// Makes the folder if need be. Compresses if the name ends in ".gz".
void write_bytes(const std::filesystem::path& path, std::span<const std::uint8_t> bytes);

inline void write_text(const std::filesystem::path& path, std::string_view text) {
  write_bytes(path, Bytes(text.begin(), text.end()));
}

// An IDX file of any element type and shape, which need not agree with `elements`.
Bytes idx_bytes(std::uint8_t type, const std::vector<std::uint32_t>& sides,
                std::span<const std::uint8_t> elements);

// Writes NHWC `pixels` to `images_path`, whose file name contains "images", and the labels beside
// it, with "labels" and "idx1" in the name. Returns the path of the labels.
std::filesystem::path write_idx(const std::filesystem::path& images_path, ImageShape shape,
                                std::span<const std::uint8_t> pixels,
                                std::span<const std::uint8_t> labels);

struct JpegOptions {
  int quality = 95;
  bool progressive = false;
  bool subsample = true;    // colour at half resolution
  bool ycck = false;        // for four channels
  bool own_tables = false;  // Huffman tables made for the image
  int restart_interval = 0;
  bool narrow = false;  // colour at half resolution across only
};

// `pixels` are HWC: grey, RGB, or CMYK inverted as Adobe stores it.
Bytes encode_jpeg(ImageShape shape, std::span<const std::uint8_t> pixels,
                  const JpegOptions& options = {});

// With an EXIF segment that holds `tiff`.
Bytes with_exif(Bytes jpeg, std::span<const std::uint8_t> tiff);

// The content of such a segment, which says only how the image is turned: 1 to 8.
Bytes exif_orientation(int orientation);

struct PngOptions {
  bool wide = false;     // 16 bits, with each byte twice
  bool palette = false;  // for one channel: value v stands for (v, 255 - v, 7), and is transparent
  bool interlaced = false;
};

// `pixels` are HWC: grey, grey and alpha, RGB, or RGB and alpha.
Bytes encode_png(ImageShape shape, std::span<const std::uint8_t> pixels,
                 const PngOptions& options = {});

struct ImageRecord {
  float label = 0;
  Bytes image;
  std::vector<float> more_labels;  // if any, all labels are stored as a list
  std::uint64_t id = 0;
  const char* label_key = "image/class/label";  // in a TFRecord
};

// Writes the records, and an index if `index_path` is given. Returns their offsets.
std::vector<std::uint64_t> write_recordio(const std::filesystem::path& path,
                                          const std::vector<ImageRecord>& records,
                                          const std::filesystem::path& index_path = {});

// Writes the records as tf.train.Examples, among other features. Returns their offsets.
std::vector<std::uint64_t> write_tfrecord(const std::filesystem::path& path,
                                          const std::vector<ImageRecord>& records);

}  // namespace paceline::test
