#include "server/rows/table_snapshot.h"

#include "server/rows/kept_records.h"
#include "server/rows/record_lists.h"
#include "server/rows/row_states.h"
#include "server/rows/table_contents.h"

namespace paceline {
namespace {

// The snapshot's copies, and the table's own records that have not changed since `version`.
RecordList records_at(std::uint64_t version, const RecordMap& live, const KeptRecords& kept,
                      std::uint32_t partition, std::uint64_t since) {
  RecordList list;
  if (since >= version) return list;
  if (!kept.is_closed(partition)) list = list_records(live, partition, since, version);
  for (const Record copy : kept.list(partition, since)) list.add(copy.id(), copy);
  return list;
}

}  // namespace

TableSnapshot::TableSnapshot(StoredTable& table)
    : table_(table.contents_), state_(table_->state), evictions_(table_->evictions) {
  const auto keeper_for = [this](const RecordMap& map) {
    return std::make_unique<KeptRecords>(table_->partitions, table_->version(), map.body_words());
  };
  rows_ = keeper_for(table_->rows);
  sightings_ = keeper_for(table_->sightings);
  table_->rows.attach(*rows_);
  table_->sightings.attach(*sightings_);
}

TableSnapshot::~TableSnapshot() {
  table_->rows.detach(*rows_);
  table_->sightings.detach(*sightings_);
}

PartitionRange TableSnapshot::partitions() const { return table_->partitions; }

wire::Evictions TableSnapshot::evictions(std::uint32_t partition) const {
  return to_wire(evictions_.at(partition - partitions().first));
}

TableSnapshot::Counts TableSnapshot::count(std::uint32_t partition, std::uint64_t since) const {
  const std::uint64_t version = state_.version();
  return {records_at(version, table_->rows, *rows_, partition, since).ids.size(),
          records_at(version, table_->sightings, *sightings_, partition, since).ids.size()};
}

std::vector<Packet<wire::RowStates>> TableSnapshot::read(std::uint32_t partition,
                                                         std::uint64_t since) const {
  const std::uint64_t version = state_.version();
  return pack_row_states(*table_, RowStateLayout(state_, table_->spec.width), partition,
                         records_at(version, table_->rows, *rows_, partition, since),
                         records_at(version, table_->sightings, *sightings_, partition, since));
}

void TableSnapshot::release(std::uint32_t partition) {
  rows_->release(partition);
  sightings_->release(partition);
}

std::uint64_t TableSnapshot::bytes_held() const { return rows_->bytes() + sightings_->bytes(); }

}  // namespace paceline
