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
  // By a file's first bytes. Null for a format without a signature, which goes by `named_like`.
  bool (*starts_like)(std::span<const std::uint8_t> start) = nullptr;
  // Throws Error.
  std::unique_ptr<Dataset> (*open)(DataFiles files, const DataSource& source);
  // Whether a file is named as one. Damage to a record file's first bytes then does not hide it.
  bool (*named_like)(const std::filesystem::path& path) = nullptr;
  // The files that stand for `folder`, or none. It is asked of a folder without record files and
  // without train/, before that is taken for one of class folders. `open` then accounts for all
  // else in the folder. Throws Error.
  std::vector<std::filesystem::path> (*find_in)(const std::filesystem::path& folder,
                                                Split split) = nullptr;

  // The rest is for record files, which hold labelled image files one after the other. Their `open`
  // is open_record_dataset, which brings shards, the index cache and the skipping of damage.
  //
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
  UnusedFiles unused;
  std::vector<std::string> warnings;

  // What a data set of these files begins with.
  DatasetInfo info() const { return {.sources = paths, .unused = unused, .warnings = warnings}; }
};

// A sentence for the user that names every format.
extern const char* const kWhatIsRead;

// The N of a name that ends in "-of-N" or has it before an extension, or 0.
std::size_t stated_shards(const std::filesystem::path& path);

// The format of record files that are named so, or null.
const FileFormat* format_by_name(const std::filesystem::path& path);

// The files in `folder` of the first format whose `find_in` has any. Throws Error.
DataFiles find_by_format(const std::filesystem::path& folder, Split split);

// The record files among `candidates`, which may be none. Throws Error if their formats differ.
DataFiles pick_record_files(const std::vector<std::filesystem::path>& candidates);

// For files that the user has named. Throws Error unless they are of one of the formats.
DataFiles recognise_files(const std::vector<std::filesystem::path>& paths);

}  // namespace paceline
