#include "worker/kvstore/exchange/table_client.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_conversion.h"

namespace paceline {
namespace {

// What a piece counts for at least, so that a message has an end.
constexpr std::uint64_t kLeastPieceWords = 8;

std::span<const float> take_rows_frame(std::span<const Payload>& frames, std::size_t values) {
  if (values == 0) return {};
  if (frames.empty() || frames.front().values.size() != values) fail("its rows do not fit");
  return std::exchange(frames, frames.subspan(1)).front().values;
}

std::size_t width_in(const Rows& rows) { return rows.values.size() / rows.ids.size(); }

void put_fetched(const TableFetch& fetch, RowRun run, const wire::RowAnswer& answer,
                 std::span<const Payload>& frames) {
  const std::size_t width = width_in(fetch.target->rows);
  float* const room = fetch.target->rows.values.data() + run.first * width;
  if (fetch.kind == TableFetch::Kind::kAll && answer.chosen().empty()) {
    fetch.target->steps = answer.steps();
    std::ranges::copy(take_rows_frame(frames, run.count * width), room);
    return;
  }
  const std::string& bits = answer.chosen();
  if (bits.size() != (run.count + 7) / 8) fail("its choice of rows does not fit");
  const auto is_chosen = [&](std::size_t row) {
    return ((static_cast<unsigned char>(bits[row / 8]) >> (row % 8)) & 1U) != 0;
  };
  std::size_t chosen = 0;
  for (std::size_t row = 0; row < run.count; ++row) chosen += is_chosen(row) ? 1 : 0;
  const float* next = take_rows_frame(frames, chosen * width).data();
  for (std::size_t row = 0; row < run.count; ++row) {
    if (is_chosen(row)) std::copy_n(std::exchange(next, next + width), width, room + row * width);
  }
}

void put_scanned(const TableScan& scan, std::size_t width, const wire::RowAnswer& answer,
                 std::span<const Payload>& frames) {
  const std::span<const float> values = take_rows_frame(frames, answer.ids_size() * width);
  *scan.target = {{{answer.ids().begin(), answer.ids().end()}, {values.begin(), values.end()}},
                  answer.rows_held()};
}

}  // namespace

void TableClient::start(TableBatch batch) {
  const auto origin = std::make_shared<OpenBatch>(OpenBatch{std::move(batch)});
  origin->done.resize(origin->batch.requests.size());
  for (std::size_t index = 0; index < origin->batch.requests.size(); ++index)
    add_shares(origin, index);
  if (origin->unanswered == 0) return origin->batch.on_done();
  ++open_batches_;
}

void TableClient::add_shares(const std::shared_ptr<OpenBatch>& origin, std::size_t index) {
  const auto& request = origin->batch.requests[index];
  const std::uint32_t key = table_of(request);
  Table& table = tables_.at(key);
  const auto add = [&](int shard, RowRun run) {
    shards_.at(shard).queues[key].unsent.push_back({origin, index, table.changes, run});
    ++origin->unanswered;
    wake(shards_[shard], key);
  };
  if (const auto* scan = std::get_if<TableScan>(&request)) return add(scan->shard, {});
  const int shards = static_cast<int>(shards_.size());
  const auto* fetch = std::get_if<TableFetch>(&request);
  if (fetch != nullptr) {
    fetch->target->versions.resize(shards);
  } else {
    ++table.changes;
  }
  const Rows& rows = fetch != nullptr ? fetch->target->rows : *std::get<TableChange>(request).rows;
  for (int shard = 0; shard < shards; ++shard) {
    const RowRun run = run_of(rows.ids, partitions_of(shard, shards));
    if (fetch == nullptr || run.count > 0) add(shard, run);
  }
}

// A shard reads rows only when its link can take them, and after a failover it reads them again. So
// a change must wait for whatever is not to see it. A refresh needs the version that it starts
// from.
bool TableClient::may_send_next(const Queue& queue) {
  if (queue.unsent.empty()) return false;
  const auto& next = queue.unsent.front().request();
  const auto* next_fetch = std::get_if<TableFetch>(&next);
  return std::ranges::none_of(queue.sent, [&](const Share& earlier) {
    const auto* fetch = std::get_if<TableFetch>(&earlier.request());
    if (std::holds_alternative<TableChange>(next))
      return fetch == nullptr || fetch->kind != TableFetch::Kind::kAhead;
    return fetch != nullptr && next_fetch != nullptr && fetch->target == next_fetch->target;
  });
}

void TableClient::wake(Shard& shard, std::uint32_t table) {
  Queue& queue = shard.queues[table];
  if (queue.is_ready || !may_send_next(queue)) return;
  queue.is_ready = true;
  shard.ready.push_back(table);
}

void TableClient::begin_epoch(int shard) {
  Shard& peer = shards_[shard];
  peer.questions.clear();
  peer.ready.clear();
  for (auto& [table, queue] : peer.queues) {
    queue.unsent.splice(queue.unsent.begin(), queue.sent);
    for (Share& share : queue.unsent) share = {share.origin, share.index, share.changes, share.run};
    queue.is_ready = false;
    wake(peer, table);
  }
}

void TableClient::fill(int shard, std::uint64_t words, Packet<wire::ToServer>& packet) {
  Shard& peer = shards_[shard];
  wire::TableRequests& requests = *packet.header.mutable_tables();
  for (std::uint64_t added = 0; !peer.ready.empty() && added < std::max(words, kLeastPieceWords);) {
    Queue& queue = peer.queues[peer.ready.front()];
    const auto share = queue.unsent.begin();
    bool is_sent = false;
    added += kLeastPieceWords;
    if (std::holds_alternative<TableChange>(share->request())) {
      is_sent = add_change(*share, packet);
      const std::size_t rows = requests.changes().rbegin()->ids_size();
      added += rows + (rows > 0 ? packet.payloads.back().values.size() : 0);
    } else if (std::holds_alternative<TableFetch>(share->request())) {
      is_sent = add_fetch(shard, share, *requests.add_fetches());
      added += requests.fetches().rbegin()->ids_size();
    } else {
      is_sent = add_scan(shard, share, *requests.add_scans());
    }
    if (!is_sent) continue;
    queue.sent.splice(queue.sent.end(), queue.unsent, share);
    if (may_send_next(queue)) continue;
    queue.is_ready = false;
    peer.ready.pop_front();
  }
}

bool TableClient::add_change(Share& share, Packet<wire::ToServer>& packet) {
  if (!share.cutter) {
    const auto& [terms, rows] = std::get<TableChange>(share.request());
    const std::size_t width = rows->ids.empty() ? 0 : width_in(*rows);
    const auto [first, count] = share.run;
    wire::RowChange numbered = terms;
    numbered.set_number(share.changes);
    share.cutter.emplace(std::move(numbered),
                         RowsView{std::span(rows->ids).subspan(first, count),
                                  std::span(rows->values).subspan(first * width, count * width)},
                         rows);
  }
  Packet<wire::RowChange> piece = share.cutter->next();
  const bool is_last = !piece.header.more();
  *packet.header.mutable_tables()->add_changes() = std::move(piece.header);
  std::ranges::move(piece.payloads, std::back_inserter(packet.payloads));
  return is_last;
}

bool TableClient::add_fetch(int shard, std::list<Share>::iterator share, wire::RowFetch& fetch) {
  const auto& asked = std::get<TableFetch>(share->request());
  const RowRun run{share->run.first + share->rows_asked,
                   std::min(share->run.count - share->rows_asked,
                            rows_per_piece(tables_.at(asked.table).width))};
  Shard& peer = shards_[shard];
  peer.questions[++peer.serials] = {asked.table, share, run};
  fetch.set_table(asked.table);
  fetch.set_serial(peer.serials);
  fetch.set_after(share->changes);
  const std::uint64_t* const ids = asked.target->rows.ids.data() + run.first;
  fetch.mutable_ids()->Add(ids, ids + run.count);
  fetch.set_array(asked.array);
  if (asked.array != wire::ROW_VALUES) *fetch.mutable_optimizer() = asked.optimizer;
  fetch.set_training(asked.training);
  if (asked.kind == TableFetch::Kind::kAhead) fetch.set_ahead(true);
  if (asked.kind == TableFetch::Kind::kRefresh) fetch.set_since(asked.target->versions[shard]);
  share->rows_asked += run.count;
  return share->rows_asked == share->run.count;
}

bool TableClient::add_scan(int shard, std::list<Share>::iterator share, wire::RowScan& scan) {
  const auto& asked = std::get<TableScan>(share->request());
  Shard& peer = shards_[shard];
  peer.questions[++peer.serials] = {asked.table, share};
  scan.set_table(asked.table);
  scan.set_serial(peer.serials);
  scan.set_after(share->changes);
  scan.set_first_place(asked.first_place);
  scan.set_most_rows(asked.most_rows);
  return true;
}

void TableClient::receive(int shard, const Packet<wire::ToWorker>& packet) {
  Shard& peer = shards_[shard];
  std::span<const Payload> frames = packet.payloads;
  try {
    for (const wire::TableReplies::Done& done : packet.header.tables().changes()) {
      std::list<Share>& sent = peer.queues[done.table()].sent;
      const auto share = std::ranges::find_if(sent, [&](const Share& each) {
        return std::holds_alternative<TableChange>(each.request()) && each.changes == done.number();
      });
      if (share == sent.end()) fail("no such change was sent");
      finish(peer, done.table(), share);
    }
    for (const wire::RowAnswer& answer : packet.header.tables().answers())
      take_answer(shard, answer, frames);
  } catch (const Error& error) {
    fail("server {} sent a wrong answer about a table: {}", shard, error.what());
  }
}

void TableClient::take_answer(int shard, const wire::RowAnswer& answer,
                              std::span<const Payload>& frames) {
  Shard& peer = shards_[shard];
  const auto asked = peer.questions.extract(answer.serial());
  if (!asked) fail("no such rows were asked for");
  const auto [table, share, run] = asked.mapped();
  if (const auto* fetch = std::get_if<TableFetch>(&share->request())) {
    put_fetched(*fetch, run, answer, frames);
    share->version = std::min(share->version.value_or(answer.version()), answer.version());
    share->rows_answered += run.count;
    if (share->rows_answered < share->run.count) return;
    fetch->target->versions[shard] = *share->version;
  } else {
    put_scanned(std::get<TableScan>(share->request()), tables_.at(table).width, answer, frames);
  }
  finish(peer, table, share);
}

void TableClient::finish(Shard& shard, std::uint32_t table, std::list<Share>::iterator share) {
  const bool is_change = std::holds_alternative<TableChange>(share->request());
  const std::shared_ptr<OpenBatch> origin = std::move(share->origin);
  const bool is_everywhere = ++origin->done[share->index] == std::ssize(shards_);
  shard.queues[table].sent.erase(share);
  wake(shard, table);
  if (is_change && is_everywhere && origin->batch.on_changed) origin->batch.on_changed(table);
  if (--origin->unanswered > 0) return;
  --open_batches_;
  origin->batch.on_done();
}

}  // namespace paceline
