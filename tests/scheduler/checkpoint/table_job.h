#pragma once

// Shards with tables, their scheduler's part in checkpoints, and a real run directory. The test
// plays the one worker.

#include <poll.h>

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/protocol/table_conversion.h"
#include "common/table/rows.h"
#include "scheduler/checkpoint/checkpoint_coordinator.h"
#include "scheduler/checkpoint/checkpoint_reader.h"
#include "scheduler/checkpoint/checkpoint_writer.h"
#include "server/shard.h"
#include "tests/scheduler/checkpoint/sample_checkpoint.h"
#include "tests/support/messages.h"

namespace paceline::test {

using NamedTables = std::vector<std::pair<std::string, TableSpec>>;

class TableJob {
 public:
  // It resumes the run's newest checkpoint, if there is one.
  TableJob(const std::filesystem::path& run, int servers, NamedTables tables, int keep = 3)
      : resumption(prepare_resumption(run, kResumeAuto, false)),
        writer_(std::make_shared<RunDisk>(run, true), {.keep = keep}, 0, wakeup_,
                resumption ? resumption->checkpoint->chain() : std::nullopt),
        tables_(std::move(tables)),
        job_({.workers = 1, .servers = servers}),
        coordinator_(job_.config(), {.keep = keep}, resume_point(), writer_,
                     {[] { return 0; }, [](auto /*steps*/) { return ""; },
                      [](const std::string& /*text*/) {},
                      [this](const std::string& text) { warnings += text + "\n"; },
                      [this](const std::string& text) { warnings += text + "\n"; }}),
        sent_(servers),
        changes_(servers, std::vector<std::uint64_t>(tables_.size())) {
    wire::Barrier barrier;
    wire::Declaration& declared = *barrier.mutable_declaration() =
        declaration(std::vector<std::uint64_t>(tables_.size()), servers);
    for (int number = 0; number < declared.keys_size(); ++number) {
      declared.mutable_keys(number)->set_name(tables_[number].first);
      *declared.mutable_keys(number)->mutable_table() = to_wire(tables_[number].second);
    }
    for (int rank = 0; rank < servers; ++rank) {
      wire::ToMember greeting = welcome(rank, 1, servers);
      *greeting.mutable_welcome()->mutable_checkpoints() = coordinator_.terms();
      shards.emplace_back(greeting);
      job_.receive(std::to_string(rank), join(wire::SERVER, rank), Time());
      request(rank, [&](auto& packet) { *packet.header.mutable_declaration() = declared; });
    }
    job_.receive("worker", join(wire::WORKER, 0), Time());
    turn();
    coordinator_.on_event(job_event::Agreed{barrier});
    coordinator_.on_event(job_event::Agreed{});
    while (coordinator_.restoring()) turn();
    wire::RowChange restart;
    *restart.mutable_write()->mutable_restart() =
        to_wire(FirstRows{FirstRows::Kind::kNormal, 1, 7});
    for (std::uint32_t table = 0; table < tables_.size() && !resumption; ++table)
      change(table, restart, {});
  }

  // To the first `reached` shards.
  void change(std::uint32_t table, const wire::RowChange& terms, const Rows& rows,
              int reached = 1 << 30) {
    const std::uint32_t width = tables_[table].second.width;
    const int servers = static_cast<int>(shards.size());
    for (int rank = 0; rank < std::min(servers, reached); ++rank) {
      RowRun run = run_of(rows.ids, partitions_of(rank, servers));
      do {
        const std::size_t count = std::min(run.count, rows_per_piece(width));
        request(rank, [&](Packet<wire::ToServer>& packet) {
          wire::RowChange& piece = *packet.header.mutable_tables()->add_changes();
          if (count == run.count) (piece = terms).set_number(++changes_[rank][table]);
          piece.set_table(table);
          piece.set_more(count < run.count);
          for (const std::uint64_t id : std::span(rows.ids).subspan(run.first, count))
            piece.add_ids(id);
          const auto values = std::span(rows.values).subspan(run.first * width, count * width);
          if (count > 0) packet.payloads.push_back(copy_payload(values));
        });
        run = {run.first + count, run.count - count};
      } while (run.count > 0);
    }
  }

  // Random gradients for so many draws of ids below `bound`.
  void push(std::uint32_t table, const RowOptimizer& optimizer, std::uint64_t seed,
            std::size_t draws, std::uint64_t bound, int reached = 1 << 30) {
    Random random(seed);
    std::vector<std::uint64_t> ids(draws);
    for (std::uint64_t& id : ids) id = random.below(bound);
    Rows rows{find_distinct(ids).ids, {}};
    rows.values.resize(rows.ids.size() * tables_[table].second.width);
    for (float& value : rows.values) value = static_cast<float>(random.uniform(-1, 1));
    wire::RowChange terms;
    *terms.mutable_push() = to_wire(optimizer);
    terms.set_weight(1);
    change(table, terms, rows, reached);
  }

  void cut(std::uint64_t step) {
    ++number_;
    for (int rank = 0; rank < std::ssize(shards); ++rank)
      request(rank, [&](auto& packet) { packet.header.set_snapshot(number_); });
    Packet<wire::ToScheduler> packet;
    wire::CheckpointPart& part = *packet.header.mutable_checkpoint();
    part.set_number(number_);
    part.set_step(step);
    part.mutable_contents();
    part.set_last(true);
    tell(wire::WORKER, 0, packet);
  }

  // Of the checkpoint that was cut. `meanwhile` is called between its parts.
  CheckpointWriter::Outcome gather(const std::function<void()>& meanwhile = [] {}) {
    while (gathered_ < number_) {
      meanwhile();
      turn();
    }
    REQUIRE(writer_.await(Seconds(60)));
    const std::vector<CheckpointWriter::Outcome> outcomes = writer_.take_outcomes();
    return outcomes.empty() ? CheckpointWriter::Outcome() : outcomes.back();
  }

  CheckpointWriter::Outcome checkpoint(std::uint64_t step) {
    cut(step);
    return gather();
  }

  void hurry() { writer_.hurry(); }

  // As after a failover to an equal copy, which is told to take the checkpoint.
  void send_again(int rank) {
    wire::ToMember order;
    order.mutable_checkpoint()->set_number(number_);
    order.mutable_checkpoint()->set_gathered(true);
    shards[rank].on_order(order);
    coordinator_.on_event(job_event::ShardMoved{rank});
    order.mutable_checkpoint()->set_take(0);
    shards[rank].on_order(order);
  }

  std::optional<Resumption> resumption;
  std::deque<Shard> shards;
  std::string warnings;
  std::uint64_t bytes_gathered = 0;

 private:
  std::optional<ResumePoint> resume_point() const {
    if (!resumption) return std::nullopt;
    const SavedCheckpoint& saved = *resumption->checkpoint;
    return ResumePoint{"saved", saved.outline(), saved.states(), saved.tables().layers()};
  }

  void request(int rank, const std::function<void(Packet<wire::ToServer>&)>& fill) {
    Packet<wire::ToServer> packet;
    packet.header.mutable_stamp()->set_job(1);
    packet.header.mutable_stamp()->set_generation(1);
    packet.header.mutable_stamp()->set_sequence(sent_[rank]++);
    fill(packet);
    shards[rank].receive(std::move(packet));
    shards[rank].work(~0ULL);
    while (shards[rank].next_reply(0)) continue;
  }

  void tell(wire::Role role, int rank, const Packet<wire::ToScheduler>& packet) {
    const Member from{.join = join(role, rank).header.join(), .rank = rank};
    bytes_gathered += bytes_in(packet.payloads);
    coordinator_.on_event(job_event::Received{&from, packet, rank});
  }

  void turn() {
    bool busy = false;
    for (int rank = 0; rank < std::ssize(shards); ++rank) {
      const auto part = shards[rank].next_checkpoint_part();
      if (part) tell(wire::SERVER, rank, *part);
      busy = busy || part;
    }
    for (CheckpointRead& read : coordinator_.take_reads())
      job_.send(complete(std::move(read), *resumption->checkpoint));
    wakeup_->clear();
    coordinator_.steer(job_, Time());
    while (std::optional<Effects> effects = job_.next_effects()) {
      for (const job_event::Any& event : effects->events) coordinator_.on_event(event);
      for (const auto& [peer, message, frames] : effects->orders) {
        busy = true;
        if (message.checkpoint().gathered()) gathered_ = message.checkpoint().number();
        if (peer == "worker" || !message.has_checkpoint()) continue;
        for (const auto& answer : shards[std::stoi(peer)].on_order(message, frames))
          tell(wire::SERVER, std::stoi(peer), answer);
      }
    }
    pollfd writer_has_news{wakeup_->fd(), POLLIN, 0};
    if (!busy) ::poll(&writer_has_news, 1, 10);
  }

  std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  CheckpointWriter writer_;
  NamedTables tables_;
  Job job_;
  CheckpointCoordinator coordinator_;
  std::vector<std::uint64_t> sent_;                  // by shard
  std::vector<std::vector<std::uint64_t>> changes_;  // by shard and table
  std::uint64_t number_ = 0;
  std::uint64_t gathered_ = 0;
};

}  // namespace paceline::test
