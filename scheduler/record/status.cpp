#include "scheduler/record/status.h"

#include <algorithm>
#include <chrono>

#include "common/base/json.h"
#include "common/net/endpoint.h"

namespace paceline {
namespace {

const char* phase_of(const Job& job) {
  switch (job.phase()) {
    case JobPhase::kGathering:
      return "gathering";
    case JobPhase::kRunning:
      return job.stopping() ? "stopping" : job.short_of_workers() ? "short of workers" : "running";
    case JobPhase::kFailed:
      return "failed";
    default:
      return "finishing";
  }
}

Json describe(const Job& job, const Member& member) {
  const std::optional<ProgressWatch::Pause> pause = job.progress().pause_of(member);
  const bool waits = job.waits_at_barrier(member) || (pause && !pause->waits_for.empty());
  const char* state = !member.is_awaited()                 ? "done"
                      : member.stage != JoinStage::kMember ? "joining"
                      : waits                              ? "waiting"
                                                           : "active";
  Json entry{{"role", member.is_worker() ? "worker" : "server"},
             {"rank", member.rank < 0 ? Json() : Json(member.rank)},
             {"host", member.join.host()},
             {"state", state},
             {"silent_seconds", (job.awake() - member.heard).count()}};
  if (member.is_worker()) {
    entry["step"] = member.pace.step;
    entry["samples_per_sec"] = member.pace.rate_at(job.awake());
    entry["still_seconds"] = pause ? pause->length.count() : 0;
    entry["awaited_seconds"] = job.progress().awaited(member).count();
    entry["waits_for"] = pause && !pause->waits_for.empty() ? Json(pause->waits_for) : Json();
    entry["where"] = pause ? Json(pause->where) : Json();
  } else {
    const wire::ServerAddress& address = member.join.address();
    entry["address"] = Endpoint{address.host(), static_cast<std::uint16_t>(address.port())}.text();
  }
  return entry;
}

}  // namespace

std::string status_json(const Job& job, const TableTotals& tables) {
  Json members = Json::array();
  for (const wire::Role role : {wire::WORKER, wire::SERVER}) {
    for (const Member* member : job.roster().of(role)) members.push_back(describe(job, *member));
  }
  const Seconds now = std::chrono::system_clock::now().time_since_epoch();
  const bool gathering = job.phase() == JobPhase::kGathering;
  const int joiners =
      static_cast<int>(std::ranges::count_if(job.roster().of(wire::WORKER), &Member::is_joiner));
  return to_text(
      {{"phase", phase_of(job)},
       {"scheduler", job.config().address},
       {"mode", name_of(job.roster().mode())},
       {"workers", gathering ? job.config().workers : job.roster().joined(wire::WORKER) - joiners},
       {"min_workers", job.config().min_workers},
       {"short_of_workers", job.short_of_workers()},
       {"stopping", job.stopping() || job.draining()},
       {"generation", job.generation()},
       {"workers_lost", job.workers_lost()},
       {"workers_joined", job.workers_entered()},
       {"servers", job.config().servers},
       {"failovers", job.shards().failovers()},
       {"backed_up", job.config().backups ? Json(job.shards().backed_up()) : Json()},
       {"missing", gathering ? job.roster().missing() : ""},
       {"seconds", job.awake().count()},
       {"unix_time", now.count()},
       {"step", job.steps()},
       {"total_steps", job.total_steps()},
       {"samples_per_sec", job.speed()},
       {"tables", tables.to_json()},
       {"members", members}},
      -1);
}

}  // namespace paceline
