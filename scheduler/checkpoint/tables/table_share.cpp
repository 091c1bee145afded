#include "scheduler/checkpoint/tables/table_share.h"

#include <algorithm>
#include <utility>

#include "common/protocol/table_conversion.h"
#include "common/protocol/table_part.h"
#include "scheduler/checkpoint/tables/table_file.h"

namespace paceline {

TableShare::TableShare(const ManifestTable& table, std::span<const TableLayer> layers,
                       std::size_t index, std::uint32_t number, PartitionRange partitions)
    : table_(&table),
      layers_(layers),
      number_(number),
      partitions_(partitions),
      next_{index},
      partition_(partitions.first) {
  seek();
}

std::uint64_t TableShare::held_in(std::uint32_t partition) const {
  return layers_[next_.layer].partitions[partition].count(next_.sightings);
}

// Goes on to the next row, or to the end.
void TableShare::seek() {
  while (next_.layer < layers_.size()) {
    for (; partition_ < partitions_.end; ++partition_, taken_ = 0) {
      if (taken_ < held_in(partition_)) return;
    }
    if (next_.sightings) ++next_.layer;
    next_.sightings = !next_.sightings;
    partition_ = partitions_.first;
  }
}

std::optional<TableRead> TableShare::next(wire::TablePart& part) {
  part.set_table(number_);
  // In every part, since a backup that is being filled may have missed the first.
  *part.mutable_state() = state_of(*table_);
  if (!std::exchange(begun_, true)) {
    for (std::uint32_t number = partitions_.first; number < partitions_.end; ++number) {
      const SavedPartition& newest = layers_.back().partitions[number];
      wire::TablePart::Partition& partition = *part.add_partitions();
      partition.set_number(number);
      partition.mutable_evictions()->set_horizon(newest.horizon);
      partition.mutable_evictions()->set_version(newest.evicted_at);
    }
    return std::nullopt;
  }
  TableRead read = next_;
  const std::span<const SavedPartition> partitions = layers_[read.layer].partitions;
  read.first = count_in(partitions.first(partition_), read.sightings) + taken_;
  const std::uint64_t row_bytes = bytes_per_row(*table_, read.sightings);
  for (std::uint64_t bytes = 0;
       bytes < kTablePartBytes && next_.layer == read.layer && next_.sightings == read.sightings;
       seek()) {
    const std::uint64_t count =
        std::min<std::uint64_t>(held_in(partition_) - taken_, rows_per_piece(table_->spec.width));
    wire::RowStates& rows = *part.add_rows();
    rows.set_table(number_);
    rows.set_partition(partition_);
    rows.set_rows(count);
    rows.set_sightings(read.sightings);
    taken_ += count;
    bytes += count * row_bytes;
  }
  return read;
}

}  // namespace paceline
