#include "server/tables/table_rounds.h"

#include <algorithm>
#include <memory>
#include <type_traits>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_conversion.h"
#include "server/tables/table_changes.h"
#include "server/tables/table_copies.h"

namespace paceline {
namespace {

// Finding a row takes about as long as updating so many elements.
constexpr std::uint64_t kElementsPerRow = 64;

std::uint64_t effort_of(const Rows& rows) {
  return rows.values.size() + kElementsPerRow * (rows.ids.size() + 1);
}

}  // namespace

TableRounds::TableRounds(Parts parts, PartitionRange partitions, bool sync)
    : parts_(std::move(parts)), partitions_(partitions), sync_(sync) {}

void TableRounds::declare(std::uint32_t key, const wire::Key& declared) {
  if (partitions_.first == partitions_.end)
    fail("a job with tables has at most {} servers", kPartitions);
  stored_.try_emplace(key, declared.name(), key, from_wire(declared.table()), partitions_);
  progress_.try_emplace(key);
  traffic_.try_emplace(key);
}

StoredTable& TableRounds::find(std::uint32_t key) {
  const auto table = stored_.find(key);
  if (table == stored_.end()) fail("key {} is not a table", key);
  return table->second;
}

void TableRounds::receive(Packet<wire::ToServer>& packet) {
  const std::uint32_t rank = packet.header.worker();
  wire::TableRequests& requests = *packet.header.mutable_tables();
  std::span<const Payload> frames = packet.payloads;
  for (const wire::RowChange& piece : requests.changes()) {
    find(piece.table());
    if (auto change = progress_.at(piece.table()).turns.assemble(rank, piece, frames))
      record(rank, std::move(*change));
  }
  if (!frames.empty()) fail("{} frames belong to no rows", frames.size());
  for (wire::RowFetch& fetch : *requests.mutable_fetches()) ask(rank, fetch);
  for (wire::RowScan& scan : *requests.mutable_scans()) ask(rank, scan);
}

void TableRounds::record(std::uint32_t rank, WholeChange change) {
  const std::uint32_t key = change.terms.table();
  const std::uint64_t number = change.terms.number();
  if (parts_.workers->find(rank)->joining) fail("it changed a table before it entered the job");
  if (change.terms.kind_case() == wire::RowChange::KIND_NOT_SET) fail("its change has no kind");
  check_change(change, find(key));
  if (change.terms.has_push()) {
    TableTraffic& traffic = traffic_.at(key);
    ++traffic.pushes;
    traffic.rows_pushed += change.rows.ids.size();
    traffic.bytes_received += change.rows.values.size() * sizeof(float);
  }
  if (progress_.at(key).turns.add({rank, std::move(change)})) return add_candidate(key);
  replies_[rank].on_applied(key, number);
}

template <typename Question>
void TableRounds::ask(std::uint32_t rank, Question& question) {
  const StoredTable& table = find(question.table());
  const TableTurns& turns = progress_.at(question.table()).turns;
  std::size_t rows = 0;
  if constexpr (std::is_same_v<Question, wire::RowFetch>) {
    rows = question.ids_size();
    table.check({question.ids().data(), rows});
  } else {
    rows = question.most_rows();
  }
  if (rows > rows_per_piece(table.spec().width) || question.after() > turns.received(rank))
    fail("its request for rows of table '{}' is too large, or out of turn", table.name());
  const bool waits = question.after() > turns.applied(rank);
  replies_[rank].ask(std::move(question), waits);
}

void TableRounds::add_candidate(std::uint32_t key) {
  if (!std::exchange(progress_.at(key).is_candidate, true)) candidates_.push_back(key);
}

// A partition is copied between two changes, and in async mode there might never be such a moment.
bool TableRounds::holds_up_fill(std::uint32_t key) const {
  return progress_.at(key).logged > 0 &&
         std::ranges::any_of(fills_, [&](const auto& each) { return each.second.key == key; });
}

bool TableRounds::has_turn() {
  for (; !candidates_.empty(); candidates_.pop_front()) {
    const std::uint32_t key = candidates_.front();
    if (progress_.at(key).turns.has_turn(members()) && !holds_up_fill(key)) return true;
    progress_.at(key).is_candidate = false;
  }
  return false;
}

std::uint64_t TableRounds::take_turn() {
  const std::uint32_t key = candidates_.front();
  std::vector<WorkerChange> turn = progress_.at(key).turns.take_turn(members());
  // To the back, so that a busy table cannot keep the others waiting.
  candidates_.pop_front();
  candidates_.push_back(key);
  wire::PushCounts counts;
  for (const auto& [rank, change] : turn) add_count(counts, rank, change.terms.number());
  WholeChange change = combine(std::move(turn), stored_.at(key), *parts_.team);
  const std::uint64_t effort = effort_of(change.rows);
  if (parts_.log->has_backups() || !parts_.log->empty()) {
    log(std::move(change), std::move(counts));
  } else {
    apply(change, counts, parts_.stamp->generation());
  }
  return effort;
}

void TableRounds::log(WholeChange change, wire::PushCounts counts) {
  ++progress_.at(change.terms.table()).logged;
  const auto rows = std::make_shared<const Rows>(std::move(change.rows));
  ChangeCutter cutter(std::move(change.terms), rows->view(), rows);
  for (bool more = true; more;) {
    Packet<wire::RowChange> piece = cutter.next();
    more = piece.header.more();
    LogEntry entry{.payloads = std::move(piece.payloads)};
    entry.header.set_generation(parts_.stamp->generation());
    *entry.header.mutable_table_change()->mutable_change() = std::move(piece.header);
    if (!more) entry.header.mutable_table_change()->mutable_counts()->Swap(&counts);
    parts_.log->append(std::move(entry));
  }
}

std::uint64_t TableRounds::apply(const LogEntry& entry) {
  const wire::LogRecord& record = entry.header;
  if (record.has_table_copy()) {
    const std::uint32_t key = record.table_copy().rows().table();
    adopt_copy(entry, find(key));
    progress_.at(key).turns.adopt(record.table_copy().counts(), record.generation(),
                                  *parts_.workers);
    return kElementsPerRow * (record.table_copy().rows().rows() + std::uint64_t{1});
  }
  std::span<const Payload> frames = entry.payloads;
  const std::optional<WholeChange> change = from_log_.add(record.table_change().change(), frames);
  if (!change) return kChunkElements;
  const std::uint32_t key = change->terms.table();
  check_change(*change, find(key));
  apply(*change, record.table_change().counts(), record.generation());
  if (int& logged = progress_.at(key).logged; logged > 0 && --logged == 0) {
    continue_fills();
    add_candidate(key);
  }
  return effort_of(change->rows);
}

void TableRounds::apply(const WholeChange& change, const wire::PushCounts& counts,
                        std::uint64_t generation) {
  const std::uint32_t key = change.terms.table();
  if (change.terms.has_push()) {
    parts_.before_change(key);
    stored_.at(key).update(change.rows.view(), change.terms.push(), *parts_.team);
  } else if (change.terms.has_write()) {
    parts_.before_change(key);
    stored_.at(key).write(change.rows.view(), change.terms.write());
  }
  TableTurns& turns = progress_.at(key).turns;
  for (const std::uint32_t rank : turns.adopt(counts, generation, *parts_.workers))
    replies_[rank].on_applied(key, turns.applied(rank));
}

std::optional<Packet<wire::ToWorker>> TableRounds::next_reply(int rank, RowsDue due,
                                                              std::uint64_t words) {
  const auto replies = replies_.find(rank);
  if (replies == replies_.end()) return std::nullopt;
  return replies->second.next(due, words, stored_, traffic_, *parts_.team);
}

void TableRounds::begin_fill(std::uint32_t server) {
  fills_[server] = {.key = stored_.begin()->first,
                    .partition = partitions_.first,
                    .end = stored_.rbegin()->first + 1};
}

void TableRounds::continue_fills() {
  for (auto fill = fills_.begin(); fill != fills_.end();) {
    const bool has_ended =
        !parts_.log->lacks_rows(fill->first) || continue_fill(fill->first, fill->second);
    fill = has_ended ? fills_.erase(fill) : std::next(fill);
  }
}

// Until then the backup applies the changes to whatever it has, and the copy replaces that.
bool TableRounds::continue_fill(std::uint32_t server, Fill& fill) {
  while (parts_.log->has_room_for_rows(server) && progress_.at(fill.key).logged == 0) {
    if (fill.partition < partitions_.end) {
      for (LogEntry& entry : copy_partition(stored_.at(fill.key), fill.key, fill.partition++,
                                            progress_.at(fill.key).turns.counts())) {
        entry.header.set_generation(parts_.stamp->generation());
        parts_.log->add_rows(server, std::move(entry));
      }
      continue;
    }
    const auto next = stored_.upper_bound(fill.key);
    if (next == stored_.end() || next->first >= fill.end) {
      parts_.log->end_rows(server);
      return true;
    }
    fill = {next->first, partitions_.first, fill.end};
  }
  return false;
}

void TableRounds::drop(std::uint32_t rank) {
  for (auto& [key, progress] : progress_) progress.turns.drop(rank);
  replies_.erase(rank);
}

void TableRounds::close_complete() {
  for (const auto& [key, progress] : progress_) add_candidate(key);
}

void TableRounds::forget_requests() {
  for (auto& [key, progress] : progress_) progress.turns.forget_requests();
  replies_.clear();
}

std::optional<Rounds::Open> TableRounds::find_open() const {
  if (!sync_) return std::nullopt;
  for (const auto& [key, progress] : progress_) {
    if (progress.turns.has_turn(members())) continue;
    if (const auto number = progress.turns.find_open()) return Rounds::Open{key, *number};
  }
  return std::nullopt;
}

std::size_t TableRounds::pending() const {
  std::size_t count = 0;
  for (const auto& [key, progress] : progress_) count += progress.turns.pending();
  for (const auto& [rank, replies] : replies_) count += replies.pending();
  return count;
}

}  // namespace paceline
