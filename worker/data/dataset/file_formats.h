#pragma once

// The formats of data files, and telling them apart by content and by name. To add a format, add a
// row to kFileFormats in file_formats.cpp.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/files/input_file.h"
#include "worker/data/dataset/dataset.h"

namespace paceline {

struct DataFiles;

struct FileFormat {
  const char* name;
  // By a file's first 32 bytes, or all of a shorter one.
  bool (*starts_like)(std::span<const std::uint8_t> start);
  // Throws Error.
  std::unique_ptr<Dataset> (*open)(DataFiles files, const DataSource& source);

  // The rest is for record files, which hold labelled image files one after the other. Their `open`
  // is open_record_dataset, which brings shards, the index cache and the skipping of damage. Only
  // they are looked for in a folder.
  //
  // Whether a file is named as one, so that damage to its first bytes does not hide it.
  bool (*named_like)(const std::filesystem::path& path) = nullptr;
  // Finds the offset and the label of every record.
  FileScan (*scan)(const InputFile& file, ScanMeter& meter) = nullptr;
  // The image of the record at `offset`, inside `buffer`. Throws DamagedData.
  std::span<const std::uint8_t> (*read)(const InputFile& file, std::uint64_t offset,
                                        std::vector<std::uint8_t>& buffer) = nullptr;
  bool takes_idx = false;  // RecordIO's lists of offsets
};

struct DataFiles {
  const FileFormat* format = nullptr;  // null: `paths` are folders of class folders
  std::vector<std::filesystem::path> paths;
  std::vector<std::string> warnings;
};

// A sentence for the user that names every format.
extern const char* const kWhatIsRead;

// The N of a name that ends in "-of-N" or has it before an extension, or 0.
std::size_t stated_shards(const std::filesystem::path& path);

// The format of record files that are named so, or null.
const FileFormat* format_by_name(const std::filesystem::path& path);

// The record files among `candidates`, which may be none. Throws Error if their formats differ.
DataFiles pick_record_files(const std::vector<std::filesystem::path>& candidates);

// For files that the user has named. Throws Error unless they are of one of the formats.
DataFiles recognise_files(const std::vector<std::filesystem::path>& paths);

}  // namespace paceline
