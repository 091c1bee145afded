#include "server/rows/row_fetch.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "server/rows/frame_builder.h"

namespace paceline {
namespace {

// What a table has under one id: one of these, or neither.
struct HeldId {
  std::uint64_t id;
  Record row;
  Record sighting;
};

bool may_have_changed(const TableContents& table, wire::RowArray array, const HeldId& held,
                      std::uint64_t since) {
  if (array != wire::ROW_VALUES) {
    // Until a row has state of its own, each update's optimizer says what that reads as.
    if (!held.row || !table.layout.is_set_at(held.row.stamp())) return table.version() > since;
  }
  if (held.row) return held.row.stamp() > since;
  if (held.sighting) return held.sighting.stamp() > since;
  return table.eviction(partition_of(held.id)).version > since;
}

void read_values(const TableContents& table, const HeldId& held, bool training,
                 FrameBuilder& frame) {
  const TableSpec& spec = table.spec;
  if (held.row) return frame.append(held.row.body(), spec.width);
  const std::uint32_t sightings = held.sighting ? held.sighting.count() : 0;
  if (spec.rows || (training && sightings + 1 >= spec.admit_after)) {
    make_first_row(table.first, held.id, frame.extend(spec.width));
  } else {
    std::ranges::fill(frame.extend(spec.width), 0.0F);
  }
}

void read_state(const TableContents& table, wire::RowArray array, Record row, FrameBuilder& frame) {
  const RowStateLayout& layout = table.layout;
  if (row && layout.is_set_at(row.stamp())) {
    frame.append(row.body() + table.offset_of(array), layout.shape.width);
  } else {
    std::ranges::fill(frame.extend(layout.shape.width), layout.first);
  }
}

}  // namespace

Packet<wire::RowAnswer> answer_row_fetch(const TableContents& table, const wire::RowFetch& fetch) {
  const std::span<const std::uint64_t> ids(fetch.ids().data(), fetch.ids().size());
  const wire::RowArray array = fetch.array();
  const bool ahead = fetch.ahead();
  const bool chooses = ahead || fetch.has_since();
  const std::uint64_t since = ahead ? std::max(table.version(), 1U) - 1 : fetch.since();

  Packet<wire::RowAnswer> answer;
  answer.header.set_version(ahead ? since : table.version());
  std::string& chosen = *answer.header.mutable_chosen();
  if (chooses) chosen.assign((ids.size() + 7) / 8, 0);
  if (static_cast<std::uint32_t>(array) > table.layout.shape.arrays) return answer;
  answer.header.set_steps(table.state.steps());

  const std::size_t width = array == wire::ROW_VALUES ? table.spec.width : table.layout.shape.width;
  FrameBuilder frame(ids.size() * width);
  for_each_batch(ids.size(), [&](std::size_t first, std::size_t count) {
    const std::span<const std::uint64_t> batch = ids.subspan(first, count);
    std::array<Record, RecordMap::kBatch> rows;
    table.rows.find(batch, rows, table.offset_of(array) + width);
    std::array<Record, RecordMap::kBatch> sightings;  // of the ids without a row
    if (table.sightings.size() > 0) {
      std::array<std::uint64_t, RecordMap::kBatch> missing;
      std::size_t size = 0;
      for (std::size_t i = 0; i < count; ++i) {
        if (!rows[i]) missing[size++] = batch[i];
      }
      table.sightings.find(std::span(missing).first(size), sightings, 1);
    }
    for (std::size_t i = 0, next_sighting = 0; i < count; ++i) {
      const HeldId held{batch[i], rows[i], rows[i] ? Record() : sightings[next_sighting++]};
      if (chooses) {
        if (may_have_changed(table, array, held, since) == ahead) continue;
        char& bits = chosen[(first + i) / 8];
        bits = static_cast<char>(bits | (1 << ((first + i) % 8)));
      }
      if (array == wire::ROW_VALUES) {
        read_values(table, held, fetch.training(), frame);
      } else {
        read_state(table, array, held.row, frame);
      }
    }
  });
  if (!frame.empty()) answer.payloads.push_back(std::move(frame).finish());
  return answer;
}

}  // namespace paceline
