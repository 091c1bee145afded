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
  // By a file's first 512 bytes, inside gzip too. Null for a format without a signature, which goes
  // by `named_like`.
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
  bool has_label_lists = false;  // from which DataSource::label_index chooses

  // The rest is for record files, which hold labelled image files one after the other. Their `open`
  // is open_record_dataset, which brings shards, the index cache and the skipping of damage.
  //
  // Finds the offset and the label of every record.
  FileScan (*scan)(const InputFile& file, const ScanOptions& options, ScanMeter& meter) = nullptr;
  // The image of the record at `offset`, inside `buffer`. Throws DamagedData.
  std::span<const std::uint8_t> (*read)(const InputFile& file, std::uint64_t offset,
                                        std::vector<std::uint8_t>& buffer) = nullptr;
  // For an archive, which may hold anything: whether it holds labelled images, and what the record
  // at `offset` is called.
  bool (*holds_samples)(const InputFile& file) = nullptr;
  std::string (*name_of)(const InputFile& file, std::uint64_t offset) = nullptr;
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

// The files in `folder` of the first format whose `find_in` has any. Throws Error.
DataFiles find_by_format(const std::filesystem::path& folder, Split split);

// The record files among `candidates`, which may be none. The others are unused, but for those that
// belong to a record file, such as its .idx. Throws Error if their formats differ, and for one that
// is named as a record file and is something else.
DataFiles pick_record_files(const std::vector<std::filesystem::path>& candidates);

// Whether a file of this name says more about the record file of its name, as an .idx does.
bool is_companion_name(const std::filesystem::path& path);

// For files that the user has named. Throws Error unless some are of one of the formats.
DataFiles recognise_files(const std::vector<std::filesystem::path>& paths);

// Throws Error, which says what it is and what to do, if one of the first of these files is a data
// set that is not read as it is, such as Parquet or an archive.
void refuse_unread_data(const std::vector<std::filesystem::path>& paths);

}  // namespace paceline
