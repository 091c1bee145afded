#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/files/input_file.h"
#include "proto/checkpoint.pb.h"
#include "scheduler/checkpoint/outline.h"

namespace paceline {

// What one of the files has of a table.
struct TableLayer {
  std::size_t file = 0;
  std::vector<SavedPartition> partitions;
  std::array<std::vector<std::uint64_t>, 2> offsets;  // of the fields of rows, and of sightings
};

// By table, the oldest first. A row takes the place of the same id's in earlier layers.
using TableLayers = std::vector<std::vector<TableLayer>>;

// The rows of one TablePart, which follow each other in their layer.
struct TableRead {
  std::size_t table = 0;  // in the outline
  std::size_t layer = 0;
  bool sightings = false;
  std::uint64_t first = 0;
};

// Reads each of a checkpoint's rows once, on demand. A file may be removed meanwhile: it stays open
// until its last row is read, and no longer, since the disk gets its room back only then.
class SavedTables {
 public:
  SavedTables() = default;
  // Throws Error if the files do not hold these tables.
  SavedTables(std::vector<ManifestTable> tables, std::span<const std::filesystem::path> files);

  std::shared_ptr<const TableLayers> layers() const { return layers_; }

  // The part's frames. Throws Error.
  std::vector<Payload> read(const TableRead& where, const wire::TablePart& part);

 private:
  struct File {
    std::optional<InputFile> input;
    std::uint64_t unread = 0;  // rows and sightings
  };

  std::vector<ManifestTable> tables_;
  std::vector<File> files_;
  std::shared_ptr<TableLayers> layers_ = std::make_shared<TableLayers>();
};

}  // namespace paceline
