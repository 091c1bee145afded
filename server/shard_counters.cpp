#include "server/shard_counters.h"

#include <algorithm>

namespace paceline {

void ShardCounters::add_staleness(std::uint64_t staleness) {
  ++staleness_count;
  staleness_sum += staleness;
  staleness_most = std::max(staleness_most, staleness);
}

wire::ShardReport ShardCounters::report(std::span<const ShardKey> keys) const {
  wire::ShardReport report;
  report.set_bytes_received(bytes_received);
  report.set_bytes_sent(bytes_sent);
  report.set_bytes_shared(bytes_shared);
  report.set_pushes_measured(staleness_count);
  report.set_staleness_sum(staleness_sum);
  report.set_most_staleness(staleness_most);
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

void ShardCounters::account(wire::ServerAccount& account) const {
  account.set_pushes(static_cast<double>(pushes) /
                     static_cast<double>(std::max<std::uint64_t>(chunks_pushed, 1)));
  account.set_staleness_sum(staleness_sum);
  account.set_staleness_count(staleness_count);
  account.set_staleness_most(staleness_most);
}

}  // namespace paceline
