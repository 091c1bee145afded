#include "scheduler/job/job_servers.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/program/printable.h"

namespace paceline {
namespace {

std::string describe_shortage(const Member& server, const wire::MemoryShortage& shortage,
                              bool resumable) {
  std::string text =
      fmt::format("table '{}' does not fit in the memory of {}. It takes {} there, for {}",
                  printable(shortage.table()), server.name(), format_bytes(shortage.bytes()),
                  format_count(shortage.rows(), "row"));
  if (shortage.backup_bytes() > 0)
    text += fmt::format(" ({} as a backup)", format_bytes(shortage.backup_bytes()));
  if (shortage.all_bytes() > shortage.bytes())
    text += fmt::format(", all tables take {}", format_bytes(shortage.all_bytes()));
  const wire::Table& spec = shortage.spec();
  return fmt::format("{}, and only {} is free.\n  Add servers on other hosts{}, or {}.", text,
                     format_bytes(shortage.available()),
                     resumable ? " and go on with --resume" : "",
                     spec.rows() > 0 ? "use a growing table with a memory_limit"
                     : spec.memory_limit() > 0
                         ? "give the table a lower memory_limit"
                         : "give the table a memory_limit, so that it evicts its oldest rows");
}

}  // namespace

void JobServers::on_message(Member& server, Packet<wire::ToScheduler>& packet) {
  const wire::ToScheduler& message = packet.header;
  if (message.has_filled()) return shards_.on_filled(server, message.filled());
  if (!message.has_handed_over()) return on_shard_state(server, packet);
  // A primary that has stopped can still send its weights.
  if (shutdown_.phase() == JobPhase::kRunning &&
      shards_.on_handed_over(server, message.handed_over())) {
    orders_.on_new_epoch(static_cast<int>(message.handed_over().number()));
  }
}

void JobServers::on_shard_state(Member& server, Packet<wire::ToScheduler>& packet) {
  const wire::ToScheduler& message = packet.header;
  const bool concludes = message.has_weights() || message.has_rows() || message.has_shard();
  if (!message.has_checkpoint() && !(concludes && shutdown_.phase() == JobPhase::kFinishing)) {
    fail<StrayMessage>("it is out of turn");
  }
  const wire::ShardStamp stamp =
      message.has_from_shard() ? message.from_shard() : shards_.stamp(server.rank);
  if (!shards_.speaks_for(server, stamp)) return;
  const auto shard = static_cast<int>(stamp.number());
  orders_.on_answer(shard, message);
  if (message.has_shard()) shutdown_.on_shard_report(server, orders_.all_reported());
  outbox_.events.emplace_back(job_event::Received{&server, std::move(packet), shard});
}

void JobServers::on_memory_shortage(const Member& server, const wire::MemoryShortage& shortage,
                                    Seconds now) {
  if (shutdown_.phase() != JobPhase::kRunning) return;
  const bool resumable = shutdown_.can_regroup() && config_.checkpoints.enabled();
  const std::string error = describe_shortage(server, shortage, resumable);
  if (shortage.exhausted() || !resumable) return shutdown_.abort(error);
  if (shutdown_.stopping()) return;
  outbox_.announce(
      fmt::format("warning: {} is running out of memory, so the job stops after a last checkpoint.",
                  server.name()));
  shutdown_.stop_after_checkpoint(error, now);
}

void JobServers::lose(Member& server, JobNews::Kind kind, const std::string& cause) {
  std::string event = fmt::format("{} {}", server.name(), cause);
  if (!shards_.can_lose(server)) {
    if (config_.backups && roster_.started()) event += "\n  It had the only whole copy of a shard.";
    shutdown_.survives_loss(server, kind, event);
    return;
  }
  const int rank = server.rank;
  // One that may still live is killed by a worker that shares its memory.
  outbox_.tell_launcher_of(server, JobNews::Kind::kGaveUp,
                           kind == JobNews::Kind::kSilent ? SIGKILL : 0);
  outbox_.announce(fmt::format("warning: {} The job goes on without it.", event));
  admission_.expel(server, "the job went on without this server, which " + cause);
  for (const int shard : shards_.remove(rank)) {
    outbox_.announce(fmt::format("Shard {} is now on {}.", shard, shards_.primary(shard).name()));
    orders_.on_new_epoch(shard);
  }
}

void JobServers::dismiss_retired() {
  while (Member* server = shards_.find_retired()) {
    const int rank = server->rank;
    outbox_.tell_launcher_of(*server, JobNews::Kind::kDeparted);
    outbox_.announce(server->name() + " has handed over its shards, and left.");
    admission_.expel(*server, "");
    shards_.remove(rank);
  }
}

bool JobServers::only_backs_up(const Member& member) const {
  return !member.is_worker() && shards_.can_lose(member) &&
         std::ranges::none_of(shards_.map().shards(), [&](const auto& placement) {
           return std::cmp_equal(placement.primary(), member.rank);
         });
}

}  // namespace paceline
