#include "server/rows/row_states.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_conversion.h"
#include "server/rows/frame_builder.h"

namespace paceline {
namespace {

// The frames of records whose bodies have `width` words, and then state of that layout.
std::vector<Payload> pack_records(std::span<const Record> records, std::size_t width,
                                  const RowStateLayout& layout) {
  const StateShape shape = layout.shape;
  FrameBuilder ids(2 * records.size());
  FrameBuilder stamps(records.size());
  FrameBuilder values(width * records.size());
  std::vector<FrameBuilder> arrays;
  for (std::uint32_t i = 0; i < shape.arrays; ++i)
    arrays.emplace_back(shape.width * records.size());
  for_each_prefetched(records, width + shape.values(), [&](Record record) {
    const std::uint64_t id = record.id();
    const std::uint32_t stamp = record.stamp();
    ids.append(&id, 2);
    stamps.append(&stamp, 1);
    values.append(record.body(), width);
    for (std::size_t i = 0; i < shape.arrays; ++i) {
      if (layout.is_set_at(stamp)) {
        arrays[i].append(record.body() + width + i * shape.width, shape.width);
      } else {
        std::ranges::fill(arrays[i].extend(shape.width), layout.first);
      }
    }
  });
  std::vector frames{std::move(ids).finish(), std::move(stamps).finish(),
                     std::move(values).finish()};
  for (FrameBuilder& array : arrays) frames.push_back(std::move(array).finish());
  return frames;
}

// The frames of one RowStates with rows. Throws Error unless they fit the table.
class UnpackedStates {
 public:
  UnpackedStates(const TableContents& table, const wire::RowStates& states,
                 std::span<const Payload> frames)
      : frames_(frames),
        ids_(take_integers<std::uint64_t>(states.rows(), "ids")),
        stamps_(take_integers<std::uint32_t>(states.rows(), "stamps")) {
    check_ids(table.spec, states.partition());
    const auto [oldest, newest] = std::ranges::minmax(stamps_);
    if (oldest == 0 || newest > table.version()) {
      fail("stamp {} is not from 1 to the table's version, {}", oldest == 0 ? 0 : newest,
           table.version());
    }
    if (states.sightings()) {
      take_counts();
    } else {
      take_rows(table, table.layout.is_set_at(newest));
    }
    if (!frames_.empty()) fail("{} frames are left over", frames_.size());
  }

  std::span<const std::uint64_t> ids() const { return ids_; }
  std::uint32_t stamp(std::size_t index) const { return stamps_[index]; }

  void copy_body(std::size_t index, float* body) const {
    for (const std::span<const float> array : arrays_) {
      const std::size_t width = array.size() / ids_.size();
      std::memcpy(body, &array[index * width], width * sizeof(float));
      body += width;
    }
  }

 private:
  std::span<const float> take(std::size_t words, const char* what) {
    const std::size_t held = frames_.empty() ? 0 : frames_[0].values.size();
    if (held != words) fail("the frame of {} has {} words in place of {}", what, held, words);
    return std::exchange(frames_, frames_.subspan(1))[0].values;
  }

  template <typename Integer>
  std::vector<Integer> take_integers(std::size_t count, const char* what) {
    const std::span<const float> words = take(count * sizeof(Integer) / sizeof(float), what);
    std::vector<Integer> integers(count);
    std::memcpy(integers.data(), words.data(), words.size_bytes());
    return integers;
  }

  void check_ids(const TableSpec& spec, std::uint32_t partition) const {
    for (const std::uint64_t id : ids_) {
      if (partition_of(id) != partition) fail("id {} is not in partition {}", id, partition);
      if (spec.rows && id >= *spec.rows) fail("id {} is not below {}", id, *spec.rows);
    }
    if (is_in_row_order(ids_)) return;
    std::vector<std::uint64_t> sorted = ids_;
    std::ranges::sort(sorted);
    const auto twice = std::ranges::adjacent_find(sorted);
    if (twice != sorted.end()) fail("id {} comes twice", *twice);
  }

  void take_counts() {
    arrays_.push_back(take(ids_.size(), "counts"));
    for (const float& word : arrays_[0]) {
      std::uint32_t count = 0;
      std::memcpy(&count, &word, sizeof count);
      if (count == 0) fail("an id cannot wait with 0 sightings");
    }
  }

  void take_rows(const TableContents& table, bool with_state) {
    const std::size_t width = table.spec.width;
    arrays_.push_back(take(ids_.size() * width, "values"));
    if (with_state) {
      const StateShape shape = table.layout.shape;
      for (std::uint32_t i = 0; i < shape.arrays; ++i) {
        arrays_.push_back(take(ids_.size() * shape.width, "state"));
      }
      return;
    }
    // Whatever state they had then is of no use now.
    constexpr std::size_t kMostArrays = 2;
    frames_ = frames_.subspan(std::min(frames_.size(), kMostArrays));
  }

  std::span<const Payload> frames_;  // those not yet taken
  std::vector<std::uint64_t> ids_;
  std::vector<std::uint32_t> stamps_;
  std::vector<std::span<const float>> arrays_;  // in the order of a body
};

}  // namespace

std::vector<Packet<wire::RowStates>> pack_row_states(const TableContents& table,
                                                     const RowStateLayout& layout,
                                                     std::uint32_t partition,
                                                     const RecordList& rows,
                                                     const RecordList& sightings) {
  std::vector<Packet<wire::RowStates>> pieces;
  const std::size_t most = rows_per_piece(table.spec.width);
  for (const bool of_sightings : {false, true}) {
    const std::vector<Record> records = in_row_order(of_sightings ? sightings : rows);
    for (std::size_t first = 0; first < records.size(); first += most) {
      const auto some = std::span(records).subspan(first, std::min(most, records.size() - first));
      Packet<wire::RowStates>& piece = pieces.emplace_back();
      piece.header.set_table(table.key);
      piece.header.set_partition(partition);
      piece.header.set_rows(static_cast<std::uint32_t>(some.size()));
      piece.header.set_sightings(of_sightings);
      piece.payloads =
          of_sightings ? pack_records(some, 1, {}) : pack_records(some, table.spec.width, layout);
    }
  }
  return pieces;
}

void restore_row_states(TableContents& table, const wire::RowStates& states,
                        std::span<const Payload> frames) {
  if (states.rows() == 0) {
    if (!frames.empty()) fail("there are frames for no rows");
    return;
  }
  const UnpackedStates unpacked(table, states, frames);
  // The table may have been saved with a higher admit_after.
  const std::uint32_t most_sightings = table.spec.admit_after - 1;
  if (states.sightings() && most_sightings == 0) return;
  const std::uint32_t horizon = table.eviction(states.partition()).horizon;
  RecordMap& map = states.sightings() ? table.sightings : table.rows;
  table.rows.close_snapshots(states.partition());
  table.sightings.close_snapshots(states.partition());
  map.reserve(states.rows());
  for_each_batch(states.rows(), [&](std::size_t first, std::size_t count) {
    std::array<std::uint64_t, RecordMap::kBatch> ids;
    std::array<std::size_t, RecordMap::kBatch> indices;
    std::size_t size = 0;
    for (std::size_t index = first; index < first + count; ++index) {
      if (unpacked.stamp(index) <= horizon) continue;
      ids[size] = unpacked.ids()[index];
      indices[size++] = index;
    }
    const auto live = std::span(ids).first(size);
    table.rows.erase(live);
    table.sightings.erase(live);
    std::array<Record, RecordMap::kBatch> records;
    map.insert(live, table.version(), records);
    for (std::size_t i = 0; i < size; ++i) {
      records[i].set_stamp(unpacked.stamp(indices[i]));
      unpacked.copy_body(indices[i], records[i].body());
      if (states.sightings()) records[i].set_count(std::min(records[i].count(), most_sightings));
    }
  });
}

}  // namespace paceline
