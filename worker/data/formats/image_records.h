#pragma once

// MXNet's image records: in each RecordIO payload a header, any labels, and an image file.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/files/input_file.h"
#include "worker/data/formats/file_scan.h"

namespace paceline {

// Finds every record, going on at the next marker after damage. InsightFace's index records, which
// hold a range of keys and no image, are no samples. In a file that has them, the first of several
// labels is the class. Throws Error.
FileScan scan_image_records(const InputFile& file, const ScanOptions& options, ScanMeter& meter);

struct ListedScan {
  FileScan scan;
  std::uint64_t unlisted = 0;         // images that are passed over
  std::uint64_t unlisted_at_end = 0;  // those of them that follow the last offset
};

// Takes only the records at `offsets`, which ascend and come from the file `index_path`.
ListedScan scan_listed_records(const InputFile& file, std::span<const std::uint64_t> offsets,
                               const std::string& index_path, const ScanOptions& options,
                               ScanMeter& meter);

// The image of the record at `offset`, inside `buffer`. Throws DamagedData.
std::span<const std::uint8_t> read_image_record(const InputFile& file, std::uint64_t offset,
                                                std::vector<std::uint8_t>& buffer);

// A framed record with one label or more. Throws DamagedData if it is too long for the format.
std::vector<std::uint8_t> make_image_record(std::uint64_t id, std::span<const float> labels,
                                            std::span<const std::uint8_t> image);

}  // namespace paceline
