#include "server/table_memory_watch.h"

#include <algorithm>
#include <limits>
#include <map>

namespace paceline {
namespace {

constexpr Seconds kMemoryReviewPeriod{0.02};
constexpr Seconds kMemoryMeasuringPeriod{1};
// For a checkpoint's pieces on their way, and for a scheduler on this host to write them.
constexpr double kRoomForCheckpoint = 320e6;
constexpr double kRoomForMessages = 64e6;
// The hash maps of all partitions are equally full, so they double within a few steps.
constexpr double kSuddenGrowth = 0.125;

// How much more it can come to take.
double room_to_grow(const TableSize& table) {
  const auto bytes = static_cast<double>(table.bytes);
  double most = std::numeric_limits<double>::infinity();
  if (table.spec.memory_limit() > 0) {
    most = table.share * static_cast<double>(table.spec.memory_limit());
  } else if (table.spec.rows() > 0) {
    const double row = table.rows > 0 ? bytes / static_cast<double>(table.rows)
                                      : static_cast<double>(table.spec.width() * sizeof(float));
    most = table.share * static_cast<double>(table.spec.rows()) * row;
  }
  return std::max(most - bytes, 0.0);
}

// Names the largest of the tables that could still grow by `notable` bytes, or else of all.
wire::MemoryShortage blame_table(std::span<const TableSize> tables, double notable) {
  std::map<std::string, std::pair<bool, wire::MemoryShortage>> by_name;
  std::uint64_t all_bytes = 0;
  for (const TableSize& table : tables) {
    auto& [grows, sum] = by_name[table.name];
    grows = grows || room_to_grow(table) > notable;
    sum.set_table(table.name);
    *sum.mutable_spec() = table.spec;
    sum.set_rows(sum.rows() + table.rows);
    sum.set_bytes(sum.bytes() + table.bytes);
    if (table.backup) sum.set_backup_bytes(sum.backup_bytes() + table.bytes);
    all_bytes += table.bytes;
  }
  wire::MemoryShortage shortage =
      std::ranges::max_element(by_name, {}, [](const auto& entry) {
        return std::pair(entry.second.first, entry.second.second.bytes());
      })->second.second;
  shortage.set_all_bytes(all_bytes);
  return shortage;
}

}  // namespace

bool TableMemoryWatch::due(Time now) const {
  return stage_ != Stage::kExhausted && now - reviewed_.time >= kMemoryReviewPeriod;
}

std::optional<wire::MemoryShortage> TableMemoryWatch::review(std::span<const TableSize> tables,
                                                             Time now) {
  double bytes = 0;
  double to_come = 0;
  for (const TableSize& table : tables) {
    bytes += sharers_ * static_cast<double>(table.bytes);
    to_come += sharers_ * room_to_grow(table);
  }
  const double last_growth = bytes - std::exchange(reviewed_, {now, bytes}).bytes;
  // A resume fills tables far faster than training will.
  if (!std::exchange(training_, std::ranges::any_of(tables, &TableSize::pushed)))
    earlier_ = recent_ = reviewed_;
  if (now - recent_.time >= kMemoryMeasuringPeriod && last_growth != 0)
    earlier_ = std::exchange(recent_, reviewed_);
  if (last_growth <= 0) return std::nullopt;
  if (now - measured_.time < kMemoryMeasuringPeriod && bytes - measured_.bytes < free_ / 32)
    return std::nullopt;
  measured_ = reviewed_;
  const std::uint64_t available = available_();
  free_ = static_cast<double>(available);

  const double before_stop = kSuddenGrowth * bytes + 2 * std::max(bytes - earlier_.bytes, 0.0);
  const double needed = std::min(kRoomForCheckpoint + std::min(before_stop, to_come), bytes);
  if (free_ >= needed || to_come <= free_ / 2) return std::nullopt;
  const bool exhausted = free_ < std::min(needed / 4, kRoomForMessages + 2 * last_growth);
  const Stage stage = exhausted ? Stage::kExhausted : Stage::kShort;
  if (stage <= stage_) return std::nullopt;
  stage_ = stage;
  wire::MemoryShortage shortage = blame_table(tables, free_ / sharers_ / 16);
  shortage.set_available(available);
  shortage.set_exhausted(exhausted);
  return shortage;
}

}  // namespace paceline
