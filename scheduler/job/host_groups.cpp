#include "scheduler/job/host_groups.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/base/units.h"

namespace paceline {

HostGroups::HostGroups(const Roster& roster, int min_workers) {
  for (const Member* worker : roster.of(wire::WORKER)) {
    const wire::Join& join = worker->join;
    const auto is_remote = [&](const Member* server) {
      return server->join.loopback() != join.loopback();
    };
    if (!join.memory_port().empty() && std::ranges::any_of(roster.of(wire::SERVER), is_remote)) {
      groups_[{join.loopback(), join.user()}].push_back(worker);
    }
  }
  std::erase_if(groups_, [](const auto& group) { return group.second.size() < 2; });
  if (min_workers > 0) obstacle_ = "under --min-workers any of them may be lost";
  if (roster.mode() == wire::ASYNC) obstacle_ = "async mode has no rounds to sum";
}

void HostGroups::introduce(const Member& member, wire::Welcome& welcome) const {
  welcome.clear_host_peers();
  const auto group = groups_.find({member.join.loopback(), member.join.user()});
  if (!obstacle_.empty() || group == groups_.end() ||
      std::ranges::count(group->second, &member) == 0) {
    return;
  }
  for (const Member* worker : group->second) {
    wire::HostPeer& peer = *welcome.add_host_peers();
    peer.set_rank(worker->rank);
    peer.set_memory_port(worker->join.memory_port());
  }
}

std::string HostGroups::describe() const {
  if (groups_.empty()) return "";
  if (!obstacle_.empty()) {
    return fmt::format("warning: workers that share a host each use its link, because {}.",
                       obstacle_);
  }
  std::size_t workers = 0;
  for (const auto& [host, group] : groups_) workers += group.size();
  return fmt::format("{} on {} sum their gradients there before they push.",
                     format_count(workers, "worker"), format_count(groups_.size(), "host"));
}

}  // namespace paceline
