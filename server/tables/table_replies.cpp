#include "server/tables/table_replies.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "common/protocol/checkpoint_part.h"
#include "common/protocol/table_conversion.h"

namespace paceline {
namespace {

// What an answer counts for at least, so that a message has an end.
constexpr std::uint64_t kLeastAnswerWords = 8;

std::uint32_t table_in(const RowQuestion& question) {
  return std::visit([](const auto& each) { return each.table(); }, question);
}

// Of state that no update has made yet, no row is chosen.
Packet<wire::RowAnswer> answer_to(const wire::RowFetch& fetch, const StoredTable& table) {
  if (fetch.array() == wire::ROW_VALUES ||
      share_state(from_wire(fetch.optimizer()), from_wire(table.state().optimizer()))) {
    return table.fetch(fetch);
  }
  Packet<wire::RowAnswer> none;
  none.header.set_chosen(std::string((fetch.ids_size() + 7) / 8, '\0'));
  return none;
}

// Of the first questions, as many as would fill `words` with all their rows.
std::vector<Packet<wire::RowAnswer>> answer_some(const std::deque<RowQuestion>& ready,
                                                 std::uint64_t words,
                                                 std::map<std::uint32_t, StoredTable>& tables,
                                                 ThreadTeam& team) {
  if (const auto* scan = std::get_if<wire::RowScan>(&ready.front()))
    return {tables.at(scan->table()).scan(*scan)};
  std::size_t count = 0;
  std::uint64_t most = 0;
  for (; count < ready.size() && most < words; ++count) {
    const auto* fetch = std::get_if<wire::RowFetch>(&ready[count]);
    if (fetch == nullptr) break;
    most += kLeastAnswerWords +
            std::uint64_t{tables.at(fetch->table()).spec().width} * fetch->ids_size();
  }
  std::vector<Packet<wire::RowAnswer>> answers(count);
  team.run(count, most * sizeof(float), [&](std::size_t turn, int /*thread*/) {
    const auto& fetch = std::get<wire::RowFetch>(ready[turn]);
    answers[turn] = answer_to(fetch, tables.at(fetch.table()));
  });
  return answers;
}

}  // namespace

void TableReplies::queue(RowQuestion question) {
  const auto* fetch = std::get_if<wire::RowFetch>(&question);
  (fetch != nullptr && fetch->ahead() ? due_later_ : due_now_).push_back(std::move(question));
}

void TableReplies::ask(RowQuestion question, bool waits) {
  if (!waits) return queue(std::move(question));
  const std::uint32_t table = table_in(question);
  waiting_[table].push_back(std::move(question));
}

void TableReplies::on_applied(std::uint32_t table, std::uint64_t number) {
  wire::TableReplies::Done& done = *done_.add_changes();
  done.set_table(table);
  done.set_number(number);
  if (auto waiting = waiting_.extract(table)) {
    for (RowQuestion& question : waiting.mapped()) queue(std::move(question));
  }
}

std::optional<Packet<wire::ToWorker>> TableReplies::next(
    RowsDue due, std::uint64_t words, std::map<std::uint32_t, StoredTable>& tables,
    std::map<std::uint32_t, TableTraffic>& traffic, ThreadTeam& team) {
  std::deque<RowQuestion>& ready = due == RowsDue::kNow ? due_now_ : due_later_;
  if (done_.changes().empty() && ready.empty()) return std::nullopt;
  Packet<wire::ToWorker> packet;
  wire::TableReplies& replies = *packet.header.mutable_tables() = std::exchange(done_, {});
  words = std::max(words, kLeastAnswerWords);
  for (std::uint64_t added = 0; added < words && !ready.empty();) {
    for (Packet<wire::RowAnswer>& answer : answer_some(ready, words - added, tables, team)) {
      const RowQuestion& question = ready.front();
      const std::uint64_t bytes = bytes_in(answer.payloads);
      if (std::holds_alternative<wire::RowFetch>(question)) {
        const std::uint32_t table = table_in(question);
        traffic[table].bytes_sent += bytes;
        traffic[table].rows_fetched += bytes / sizeof(float) / tables.at(table).spec().width;
      }
      added += kLeastAnswerWords + bytes / sizeof(float);
      answer.header.set_serial(
          std::visit([](const auto& each) { return each.serial(); }, question));
      *replies.add_answers() = std::move(answer.header);
      std::ranges::move(answer.payloads, std::back_inserter(packet.payloads));
      ready.pop_front();
    }
  }
  return packet;
}

std::size_t TableReplies::pending() const {
  std::size_t count = done_.changes_size() + due_now_.size() + due_later_.size();
  for (const auto& [table, questions] : waiting_) count += questions.size();
  return count;
}

}  // namespace paceline
