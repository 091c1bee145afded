#pragma once

// What one file of a checkpoint holds of a table. docs/reference/checkpoints.md has the format.

#include <cstdint>
#include <span>
#include <vector>

#include "common/tensor/safetensors.h"
#include "proto/tables.pb.h"
#include "scheduler/checkpoint/outline.h"

namespace paceline {

// Of that file's rows of the table, or of its sightings: one for each field, as in table_part.h.
std::vector<TensorHeader> field_tensors(const ManifestTable& table, bool sightings,
                                        std::uint64_t count);
TensorHeader partitions_tensor(const ManifestTable& table);

std::vector<std::uint32_t> field_words(const ManifestTable& table, bool sightings);
std::uint64_t bytes_per_row(const ManifestTable& table, bool sightings);

std::uint64_t count_in(std::span<const SavedPartition> partitions, bool sightings);

// What a file would take for all their rows.
std::uint64_t whole_bytes(std::span<const ManifestTable> tables);

wire::TableState state_of(const ManifestTable& table);
// Throws Error for a state that makes no sense.
void set_state(ManifestTable& table, const wire::TableState& state);

}  // namespace paceline
