#include "scheduler/record/table_totals.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/base/json.h"
#include "common/base/units.h"
#include "common/table/row_order.h"

namespace paceline {
namespace {

// A count that has fallen has begun again.
std::uint64_t rise_of(std::uint64_t then, std::uint64_t now) {
  return now < then ? now : now - then;
}

Json unless_zero(std::uint64_t count) { return count > 0 ? Json(count) : Json(); }

}  // namespace

void TableTotals::add(const std::string& sender,
                      const google::protobuf::RepeatedPtrField<wire::TableAccount>& accounts) {
  for (const wire::TableAccount& now : accounts) {
    const auto table = tables_.find(now.table());
    if (table == tables_.end() || now.shard() >= kPartitions) continue;
    Part& part = table->second.shards[now.shard()];
    const wire::TableAccount before = std::exchange(part.totals, now);
    const auto [last, is_new] = part.last.try_emplace(sender);
    wire::TableAccount then = std::exchange(last->second, now);
    // A backup has evicted the same rows as its primary.
    if (is_new) then.set_evictions(std::min(before.evictions(), now.evictions()));
    wire::TableAccount& totals = part.totals;
    totals.set_evictions(before.evictions() + rise_of(then.evictions(), now.evictions()));
    totals.set_rows_fetched(before.rows_fetched() +
                            rise_of(then.rows_fetched(), now.rows_fetched()));
    totals.set_rows_pushed(before.rows_pushed() + rise_of(then.rows_pushed(), now.rows_pushed()));
    totals.set_bytes_received(before.bytes_received() +
                              rise_of(then.bytes_received(), now.bytes_received()));
    totals.set_bytes_sent(before.bytes_sent() + rise_of(then.bytes_sent(), now.bytes_sent()));
  }
}

wire::TableAccount TableTotals::Table::sum() const {
  wire::TableAccount sum;
  for (const auto& [shard, part] : shards) {
    const wire::TableAccount& more = part.totals;
    sum.set_rows(sum.rows() + more.rows());
    sum.set_bytes(sum.bytes() + more.bytes());
    sum.set_waiting(sum.waiting() + more.waiting());
    sum.set_steps(std::max(sum.steps(), more.steps()));
    sum.set_evictions(sum.evictions() + more.evictions());
    sum.set_rows_fetched(sum.rows_fetched() + more.rows_fetched());
    sum.set_rows_pushed(sum.rows_pushed() + more.rows_pushed());
    sum.set_bytes_received(sum.bytes_received() + more.bytes_received());
    sum.set_bytes_sent(sum.bytes_sent() + more.bytes_sent());
  }
  return sum;
}

std::uint64_t TableTotals::most_updates() const {
  std::uint64_t most = 0;
  for (const auto& [number, table] : tables_) most = std::max(most, table.sum().steps());
  return most;
}

Json TableTotals::to_json() const {
  const auto per_step = [steps = steps()](std::uint64_t count) {
    return steps > 0 ? Json(static_cast<double>(count) / steps) : Json();
  };
  Json list = Json::array();
  for (const auto& [number, table] : tables_) {
    const wire::Table& spec = table.key.table();
    const wire::TableAccount sum = table.sum();
    list.push_back({{"name", table.key.name()},
                    {"width", spec.width()},
                    {"most_rows", unless_zero(spec.rows())},
                    {"memory_limit", unless_zero(spec.memory_limit())},
                    {"rows", sum.rows()},
                    {"bytes", sum.bytes()},
                    {"waiting", sum.waiting()},
                    {"evictions", sum.evictions()},
                    {"updates", sum.steps()},
                    {"rows_fetched_per_step", per_step(sum.rows_fetched())},
                    {"rows_pushed_per_step", per_step(sum.rows_pushed())},
                    {"bytes_per_step", per_step(sum.bytes_received() + sum.bytes_sent())}});
  }
  return list;
}

std::vector<std::string> TableTotals::log_lines() const {
  constexpr std::size_t kMostLines = 8;
  std::vector<std::pair<wire::TableAccount, const wire::Key*>> largest;
  for (const auto& [number, table] : tables_) largest.emplace_back(table.sum(), &table.key);
  std::ranges::stable_sort(largest, std::greater(), [](auto& each) { return each.first.bytes(); });
  const double count = steps();
  std::vector<std::string> lines;
  for (const auto& [sum, key] : largest) {
    if (lines.size() + 1 == kMostLines && largest.size() > kMostLines) {
      lines.push_back(
          fmt::format("summary.json has {} smaller tables", largest.size() - lines.size()));
      break;
    }
    std::string& line =
        lines.emplace_back(fmt::format("Table '{}': {} in {}", key->name(),
                                       format_count(sum.rows(), "row"), format_bytes(sum.bytes())));
    if (sum.waiting() > 0) line += fmt::format(", {} waiting for admission", sum.waiting());
    if (sum.evictions() > 0) line += fmt::format(", {} evicted", sum.evictions());
    if (count == 0 || sum.rows_pushed() == 0) continue;
    const double bytes = static_cast<double>(sum.bytes_received() + sum.bytes_sent()) / count;
    line += fmt::format("; a step fetches {:.0f} and pushes {:.0f}, in {}",
                        static_cast<double>(sum.rows_fetched()) / count,
                        static_cast<double>(sum.rows_pushed()) / count,
                        format_bytes(static_cast<std::uint64_t>(bytes)));
  }
  return lines;
}

}  // namespace paceline
