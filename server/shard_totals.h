#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "common/protocol/checkpoint_part.h"
#include "proto/control.pb.h"
#include "proto/exchange.pb.h"
#include "server/shard_key.h"

namespace paceline {

// A shard's traffic, pushes and staleness since the start of the job.
class ShardTotals {
 public:
  void add_received(const Packet<wire::ToServer>& packet) {
    sums_.set_bytes_received(sums_.bytes_received() + bytes_in(packet.payloads));
    row_bytes_received_ += row_bytes_in(packet);
    for (const wire::RowFetch& fetch : packet.header.tables().fetches())
      fetches_ahead_ = fetches_ahead_ || fetch.ahead();
  }
  void add_sent(const Packet<wire::ToWorker>& packet) {
    sums_.set_bytes_sent(sums_.bytes_sent() + bytes_in(packet.payloads));
    row_bytes_sent_ += row_bytes_in(packet);
  }
  void add_shared(std::uint64_t bytes) { sums_.set_bytes_shared(sums_.bytes_shared() + bytes); }

  // To one chunk.
  void add_pushes(std::uint64_t workers, bool are_its_first) {
    pushes_ += workers;
    chunks_pushed_ += are_its_first ? 1 : 0;
  }

  void add_staleness(std::uint64_t updates) {
    sums_.set_pushes_measured(sums_.pushes_measured() + 1);
    sums_.set_staleness_sum(sums_.staleness_sum() + updates);
    sums_.set_most_staleness(std::max<std::uint64_t>(sums_.most_staleness(), updates));
  }

  void account(wire::ServerAccount& account) const {
    account.set_pushes(static_cast<double>(pushes_) /
                       static_cast<double>(std::max<std::uint64_t>(chunks_pushed_, 1)));
    account.set_staleness_sum(sums_.staleness_sum());
    account.set_staleness_count(sums_.pushes_measured());
    account.set_staleness_most(sums_.most_staleness());
    account.set_row_bytes_received(row_bytes_received_);
    account.set_row_bytes_sent(row_bytes_sent_);
    account.set_fetches_ahead(fetches_ahead_);
  }

  wire::ShardReport report(std::span<const ShardKey> keys, std::uint64_t bytes_to_backups) const {
    wire::ShardReport report = sums_;
    report.set_bytes_to_backups(bytes_to_backups);
    for (const ShardKey& key : keys) {
      for (std::uint32_t slot = 0; slot < key.slots(); ++slot) {
        const std::uint64_t updates = key.updates(slot);
        const bool fewest = report.chunks() == 0 || updates < report.fewest_updates();
        if (fewest) report.set_fewest_updates(updates);
        report.set_most_updates(std::max(report.most_updates(), updates));
        report.set_chunks(report.chunks() + 1);
        report.set_bytes(report.bytes() + key.weights(slot).size_bytes());
      }
    }
    return report;
  }

 private:
  // Their ids are in the header.
  template <typename Header>
  static std::uint64_t row_bytes_in(const Packet<Header>& packet) {
    const bool has_rows = packet.header.has_tables() || packet.header.collective().has_rows();
    return has_rows ? packet.header.ByteSizeLong() + bytes_in(packet.payloads) : 0;
  }

  wire::ShardReport sums_;
  std::uint64_t row_bytes_received_ = 0;
  std::uint64_t row_bytes_sent_ = 0;
  bool fetches_ahead_ = false;
  std::uint64_t pushes_ = 0;
  std::uint64_t chunks_pushed_ = 0;  // at least once
};

}  // namespace paceline
