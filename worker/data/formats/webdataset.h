#pragma once

// WebDataset's shards. They are tar archives in which the members of a sample have the same name up
// to the first dot of its last part: an image, and a label in a .cls or a .json file.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/files/input_file.h"
#include "worker/data/formats/file_scan.h"

namespace paceline {

// The largest member that is read for a label.
inline constexpr std::uint64_t kLongestLabelMember = 128 << 10;

// Whether an archive, which may be gzip, has an image and a label of one name in its first 16 MiB.
// Throws Error.
bool is_webdataset(const InputFile& file);

// Finds every labelled image, going on at the next header after damage. A sample's
// members need not be neighbours. Throws Error.
FileScan scan_webdataset(const InputFile& file, const ScanOptions& options, ScanMeter& meter);

// The member whose headers start at `offset`, inside `buffer`. Throws DamagedData.
std::span<const std::uint8_t> read_tar_member(const InputFile& file, std::uint64_t offset,
                                              std::vector<std::uint8_t>& buffer);

// Its name. Throws Error.
std::string name_tar_member(const InputFile& file, std::uint64_t offset);

// Throws Error, with the way to unpack it.
[[noreturn]] void refuse_plain_tar(const std::string& path);

}  // namespace paceline
