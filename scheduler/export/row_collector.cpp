#include "scheduler/export/row_collector.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_conversion.h"
#include "common/table/row_order.h"
#include "common/table/rows.h"
#include "common/tensor/dtype.h"

namespace paceline {
namespace {

constexpr int kMostOpenPieces = 32;

// Of a block or a scan: about 512 KiB, or fewer rows if they are narrow.
std::uint64_t rows_at_once(const ExportedTable& table) {
  return 8 * rows_per_piece(table.key.table().width());
}

}  // namespace

RowCollector::RowCollector(std::vector<ExportedTable> tables, int shards)
    : tables_(std::move(tables)), shards_(shards), places_(tables_.size()) {
  for (std::size_t table = 0; table < tables_.size(); ++table) {
    tables_[table].held.assign(shards, 0);
    for (int shard = 0; shard < shards; ++shard) scan({.table = table, .shard = shard});
  }
}

void RowCollector::place(std::span<const std::uint64_t> offsets) {
  auto offset = offsets.begin();
  for (std::size_t index = 0; index < tables_.size(); ++index) {
    const ExportedTable& table = tables_[index];
    places_[index].values = *offset++;
    if (!table.listed) {
      stretches_.push_back({index, 0, table.key.table().rows()});
      continue;
    }
    places_[index].ids = *offset++;
    std::uint64_t first = 0;
    for (int shard = 0; shard < shards_; first += table.held[shard++]) {
      if (table.held[shard] == 0) continue;
      stretches_.push_back({index, first, first + table.held[shard], shard,
                            first_place_of(partitions_of(shard, shards_).first)});
    }
  }
}

wire::TableRequests& RowCollector::ask(const Stretch& stretch, std::shared_ptr<Block> block) {
  unsent_.push_back(++serial_);
  return (asked_[serial_] = {stretch, {}, std::move(block)}).message;
}

void RowCollector::scan(const Stretch& stretch) {
  const ExportedTable& table = tables_[stretch.table];
  wire::RowScan& scan = *ask(stretch).add_scans();
  scan.set_table(table.number);
  scan.set_serial(serial_);
  scan.set_first_place(stretch.first_place);
  scan.set_most_rows(std::min(stretch.end - stretch.first, rows_at_once(table)));
}

void RowCollector::fetch_block(Stretch stretch) {
  const ExportedTable& table = tables_[stretch.table];
  if (const std::uint64_t most = rows_at_once(table); stretch.end - stretch.first > most) {
    stretches_.push_front({stretch.table, stretch.first + most, stretch.end});
    stretch.end = stretch.first + most;
  }
  std::vector<std::uint64_t> ids(stretch.end - stretch.first);
  std::iota(ids.begin(), ids.end(), stretch.first);
  ids = find_distinct(ids).ids;
  const auto block = std::make_shared<Block>();
  block->values.resize(ids.size() * table.key.table().width());
  for (stretch.shard = 0; stretch.shard < shards_; ++stretch.shard) {
    const RowRun run = run_of(ids, partitions_of(stretch.shard, shards_));
    if (run.count == 0) continue;
    ++block->awaited;
    wire::RowFetch& fetch = *ask(stretch, block).add_fetches();
    fetch.set_table(table.number);
    fetch.set_serial(serial_);
    fetch.mutable_ids()->Add(ids.data() + run.first, ids.data() + run.first + run.count);
  }
}

std::vector<RowCollector::Request> RowCollector::take_requests(bool more) {
  for (; more && open_pieces_ < kMostOpenPieces && !stretches_.empty(); ++open_pieces_) {
    const Stretch stretch = stretches_.front();
    stretches_.pop_front();
    tables_[stretch.table].listed ? scan(stretch) : fetch_block(stretch);
  }
  std::vector<Request> requests;
  for (const std::uint64_t serial : std::exchange(unsent_, {})) {
    if (const auto found = asked_.find(serial); found != asked_.end())
      requests.push_back({found->second.stretch.shard, found->second.message});
  }
  return requests;
}

void RowCollector::on_shard_moved(int shard) {
  for (const auto& [serial, asked] : asked_) {
    if (asked.stretch.shard == shard) unsent_.push_back(serial);
  }
}

std::vector<FilePiece> RowCollector::add(const wire::RowAnswer& answer,
                                         std::span<const Payload> frames) {
  const auto entry = asked_.extract(answer.serial());
  if (entry.empty()) return {};  // it was asked for twice
  const auto& [stretch, message, block] = entry.mapped();
  ExportedTable& table = tables_[stretch.table];
  if (stretch.first == stretch.end) {
    table.held[stretch.shard] = answer.rows_held();
    return {};
  }
  places_[stretch.table].trained = answer.steps() > 0;
  const std::size_t width = table.key.table().width();
  const auto& ids = block ? message.fetches(0).ids() : answer.ids();
  const auto rows = static_cast<std::uint64_t>(ids.size());
  std::vector<float> values;
  for (const Payload& frame : frames)
    values.insert(values.end(), frame.values.begin(), frame.values.end());
  if (values.size() != rows * width || (!block && rows != message.scans(0).most_rows()))
    fail("a server did not send the rows of table '{}' that it was asked for", table.key.name());

  if (block) {
    const float* row = values.data();
    for (const std::uint64_t id : ids) {
      std::copy_n(row, width, block->values.data() + (id - stretch.first) * width);
      row += width;
    }
    if (--block->awaited > 0) return {};
    --open_pieces_;
    return {piece_of_rows(stretch, std::move(block->values))};
  }
  --open_pieces_;
  // Taking turns keeps all servers at work.
  if (stretch.first + rows < stretch.end) {
    stretches_.push_back({stretch.table, stretch.first + rows, stretch.end, stretch.shard,
                          place_of(*ids.rbegin()) + 1});
  }
  return {piece_of(places_[stretch.table].ids + stretch.first * sizeof(std::uint64_t),
                   std::vector<std::uint64_t>(ids.begin(), ids.end())),
          piece_of_rows(stretch, std::move(values))};
}

FilePiece RowCollector::piece_of_rows(const Stretch& stretch, std::vector<float> values) {
  const wire::Key& key = tables_[stretch.table].key;
  Place& place = places_[stretch.table];
  const auto type = static_cast<DType>(key.type());
  const std::uint64_t offset = place.values + stretch.first * key.table().width() * size_of(type);
  if (type == DType::kFloat32) {
    place.nonfinite.add(values);
    return piece_of(offset, std::move(values));
  }
  std::vector<std::uint16_t> narrowed(values.size());
  narrow(values, type, narrowed.data());
  widen(narrowed.data(), type, values);
  place.nonfinite.add(values);
  return piece_of(offset, std::move(narrowed));
}

Nonfinite RowCollector::nonfinite() const {
  Nonfinite found;
  for (std::size_t table = 0; table < tables_.size(); ++table) {
    const Place& place = places_[table];
    if (place.nonfinite.is_divergence(true, place.trained))
      return {fmt::format("table '{}' holds a NaN or an infinity", tables_[table].key.name())};
    found.infinities += place.nonfinite.infinities;
  }
  return found;
}

}  // namespace paceline
