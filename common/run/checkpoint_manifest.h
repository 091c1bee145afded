#pragma once

// manifest.json, which lists what a checkpoint holds. docs/reference/checkpoints.md has the format.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/error_types.h"
#include "common/table/first_rows.h"
#include "common/table/row_optimizer.h"
#include "common/table/table_spec.h"
#include "common/tensor/optimizer.h"
#include "common/tensor/tensor_layout.h"

namespace paceline {

// A checkpoint without tables is written as version 1.
inline constexpr std::uint64_t kCheckpointVersion = 2;
inline constexpr const char* kManifestFile = "manifest.json";
// Beside model.safetensors and model.json.
inline constexpr const char* kOptimizerFile = "optimizer.safetensors";
inline constexpr const char* kResidualsFile = "residuals.safetensors";
inline constexpr const char* kProgramFile = "program.json";
inline constexpr const char* kHistoryFile = "history.json";
// In place of model.safetensors, where the program has written that itself.
inline constexpr const char* kKeysFile = "keys.safetensors";
inline constexpr const char* kStatePrefix = "state-";  // before the name of a program's state
inline constexpr const char* kTablesPrefix = "tables-";
inline constexpr int kMostStateArrays = 8;

// They count from 0, and each has the rows that have changed since the one before.
std::string table_file_name(std::size_t number);

// Its files were read, and are not what was written. Any other Error says nothing against it.
class DamagedCheckpoint : public Error {
 public:
  using Error::Error;
};

// The checkpoint may be sound, but a later release wrote it.
class NewerFormat : public Error {
 public:
  using Error::Error;
};

// The length and the CRC-32 of some bytes.
struct Checksum {
  std::uint64_t bytes = 0;
  std::uint32_t crc = 0;

  void add(std::span<const std::byte> more);
  bool operator==(const Checksum&) const = default;
};

// The updates that a chunk has had. Chunks of a key differ only if some skipped an update.
struct UpdateCounts {
  UpdateRule rule = UpdateRule::kAssign;
  std::uint64_t updates = 0;
  std::uint64_t under_rule = 0;

  bool operator==(const UpdateCounts&) const = default;
};

struct ManifestKey {
  std::string name;
  std::string counter_name;
  TensorLayout layout;
  int state_arrays = 0;
  std::vector<int> residuals;        // the workers that have one
  std::vector<UpdateCounts> counts;  // by chunk, or one for all

  bool operator==(const ManifestKey&) const = default;
};

struct ManifestTable {
  std::string name;
  TableSpec spec;
  // As in wire::TableState, of the shard that has had the most changes.
  FirstRows first;
  std::optional<RowOptimizer> optimizer;
  std::uint64_t version = 0;
  std::uint64_t steps = 0;
  std::uint64_t state_version = 0;
  std::uint64_t least_version = 0;  // of any shard
  std::uint64_t rows_held = 0;
  std::uint64_t sightings_held = 0;
  std::uint64_t nonfinite = 0;  // values
  std::size_t first_file = 0;   // its rows are in this one and all later ones

  StateShape state_shape() const;
  bool operator==(const ManifestTable&) const = default;
};

using NamedValues = std::vector<std::pair<std::string, std::string>>;

struct Manifest {
  std::uint64_t step = 0;
  NamedValues settings;
  std::map<std::string, Checksum> files;
  std::vector<ManifestKey> keys;
  std::vector<ManifestTable> tables;

  std::size_t table_files() const;
  bool operator==(const Manifest&) const = default;
};

std::string format_manifest(const Manifest& manifest);

// Puts the line with the checksum before `rest`, which is all of a manifest but that line.
std::string seal_manifest(std::string_view rest);

// Throws NewerFormat or DamagedCheckpoint.
Manifest parse_manifest(std::string_view text);

// Of the checkpoint in `folder`. Throws as above, or Error if a file cannot be read.
Manifest read_manifest(const std::filesystem::path& folder);
// The same, once every file that it lists has been found whole.
Manifest verify_checkpoint(const std::filesystem::path& folder);

}  // namespace paceline
