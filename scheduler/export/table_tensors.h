#pragma once

// Which tensors stand for a job's tables in its model file.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/tensor/safetensors.h"
#include "proto/control.pb.h"

namespace paceline {

// A table or a row-sparse key, under one of its names in the file.
struct ExportedTable {
  std::uint32_t number = 0;  // of its key
  wire::Key key;
  std::string values_name;
  std::string ids_name;
  std::vector<std::uint64_t> held;  // rows, by shard
  // The file has the rows that the servers hold, with their ids. Otherwise it has a row for each
  // id.
  bool listed = false;

  std::uint64_t rows_held() const;
  // The values, and then the ids if it is listed.
  std::vector<TensorHeader> tensors() const;
};

// The model that a worker has sent takes the place of row-sparse keys, as of all others.
struct ModelSource {
  bool from_worker = false;
  std::vector<wire::ModelPart::Table> prefixes;
};

// Those of the job's `keys` that belong in the file, with their names.
std::vector<ExportedTable> tables_to_export(std::span<const wire::Key> keys,
                                            const ModelSource& source);

// For tables whose rows have been counted, and which join `others` in a file that should take at
// most `room` bytes. Lists fixed tables that would not fit otherwise, and changes names that are
// taken. Returns a warning for each such case.
std::vector<std::string> fit_tables(std::span<ExportedTable> tables,
                                    std::span<const TensorHeader> others, double room);

}  // namespace paceline
