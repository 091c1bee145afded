#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/files/input_file.h"
#include "scheduler/checkpoint/outline.h"
#include "scheduler/checkpoint/tables/saved_tables.h"
#include "scheduler/checkpoint/tables/table_chain.h"

namespace paceline {

// Reads a checkpoint's values on demand. Its files stay open, so they may be removed meanwhile. For
// one thread at a time, but for the outline and the states' sizes.
class SavedCheckpoint {
 public:
  // Checks every file. Throws NewerFormat, DamagedCheckpoint, or Error if it cannot be read.
  explicit SavedCheckpoint(const std::filesystem::path& folder);

  const CheckpointOutline& outline() const { return outline_; }
  // The program's named states, with their sizes.
  std::map<std::string, std::uint64_t> states() const;
  SavedTables& tables() { return tables_; }
  const SavedTables& tables() const { return tables_; }
  const std::optional<TableChain>& chain() const { return chain_; }

  // These throw Error. `layout` says how the array is to lie in memory, and has its shape in a
  // file.
  Payload read(const ArrayId& array, const TensorLayout& layout, std::uint32_t chunk);
  std::string read_state(const std::string& name, std::uint64_t offset, std::uint64_t bytes) const;
  // In the keys and tables that no optimizer has updated; the others have none.
  std::uint64_t count_infinities();

 private:
  struct Place {
    const InputFile* file = nullptr;
    std::uint64_t offset = 0;
  };

  void find_arrays(const std::filesystem::path& folder, const char* weights_file);
  void open_tables(const std::filesystem::path& folder, const Manifest& manifest);
  const std::vector<float>& reordered(const ArrayId& array, const TensorLayout& layout,
                                      std::uint64_t first);

  CheckpointOutline outline_;
  std::map<std::string, InputFile> files_;
  std::map<std::string, const InputFile*> states_;
  std::map<ArrayId, Place> arrays_;
  SavedTables tables_;
  std::optional<TableChain> chain_;
  // Parts of the key that is being read, by their first element.
  std::map<std::pair<ArrayId, std::uint64_t>, std::vector<float>> reordered_;
  TensorLayout reordered_as_;
};

}  // namespace paceline
