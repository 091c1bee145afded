#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "common/tensor/safetensors.h"
#include "scheduler/checkpoint/nonfinite.h"
#include "scheduler/checkpoint/outline.h"
#include "scheduler/checkpoint/tables/table_chain.h"

namespace paceline {

// The tables of a checkpoint that is being written: links to the earlier files that it builds on,
// and the places in its own file, which the caller writes. Calls come in the order below.
class TableDraft {
 public:
  // `folder` is the draft's descriptor, and outlives this.
  TableDraft(int folder, std::vector<ManifestTable> tables);

  // Returns for each table the version up to which the links have its rows. That is zero for all if
  // a file cannot be linked, or has been altered. `checkpoint` is where the base lies now.
  std::vector<std::uint64_t> build_on(const TableChain& base,
                                      const std::filesystem::path& checkpoint);

  // May be repeated. The file's name is known after it.
  SafetensorsPlan lay_out(const checkpoint_write::TablePlan& plan);
  std::string file_name() const { return table_file_name(linked_.size()); }
  // A link that is left under that name would be written through, into earlier checkpoints.
  void free_name() const;
  std::uint64_t offset_of_partitions(std::size_t table) const { return places_[table].partitions; }
  std::uint64_t offset_of(const checkpoint_write::TableField& field) const;

  void inspect(const checkpoint_write::TableField& field);
  Nonfinite nonfinite() const;

  // Adds the tables and the links to a manifest that has the new file, which is synced. The result
  // lacks the checkpoint's path.
  TableChain complete(Manifest& manifest) const;

 private:
  struct Places {
    std::uint64_t partitions = 0;
    std::array<std::vector<std::uint64_t>, 2> fields;  // of rows, and of sightings
  };
  struct Found {
    NonfiniteCount values;
    NonfiniteCount state;
  };

  void unlink_all();

  int folder_;
  std::vector<ManifestTable> tables_;
  std::vector<TableChain::File> linked_;
  std::vector<Places> places_;  // by table
  std::vector<Found> found_;    // likewise
};

}  // namespace paceline
