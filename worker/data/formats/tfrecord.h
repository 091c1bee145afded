#pragma once

// TensorFlow's record files. A record is a 64-bit length and its checksum, then a tf.train.Example
// of that length and its checksum.

#include <cstdint>
#include <span>
#include <vector>

#include "common/files/input_file.h"
#include "worker/data/formats/file_scan.h"

namespace paceline {

// By the checksum in the first 12 bytes.
bool starts_like_tfrecord(std::span<const std::uint8_t> start);

// Finds every record, going on at the next sound length after damage. It reads few of the images.
// Throws Error.
FileScan scan_tfrecords(const InputFile& file, const ScanOptions& options, ScanMeter& meter);

// The image of the record at `offset`, inside `buffer`, once both checksums hold. Throws
// DamagedData.
std::span<const std::uint8_t> read_tfrecord_image(const InputFile& file, std::uint64_t offset,
                                                  std::vector<std::uint8_t>& buffer);

}  // namespace paceline
