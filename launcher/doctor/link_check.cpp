#include "launcher/doctor/link_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "common/base/units.h"

namespace paceline {
namespace {

// That one host connects to.
constexpr std::size_t kMostTargets = 128;
// A host is measured against so many at once, so that its own link is the limit and not one of
// theirs.
constexpr std::size_t kPeers = 3;

class LinkCheck {
 public:
  LinkCheck(std::span<const ListeningHost> hosts, const wire::ProbeRequest& common,
            ProbeRunner& runner, Seconds timeout)
      : hosts_(hosts), common_(common), runner_(runner), timeout_(timeout) {}

  void reach() {
    std::vector<Probe> probes;
    std::vector<std::vector<Target>> targets;
    for (std::size_t from = 1; from < hosts_.size(); ++from) {
      wire::ProbeRequest& request = probes.emplace_back(Probe{hosts_[from].index, common_}).request;
      request.mutable_reach();
      for (const Target& target : targets.emplace_back(targets_of(from)))
        *request.mutable_reach()->add_targets() = *target.address;
    }
    const std::vector<wire::ProbeResult> results = runner_.run(probes, timeout_);
    for (std::size_t from = 1; from < hosts_.size(); ++from)
      note_contacts(from, targets[from - 1], results[from - 1]);
  }

  // Groups of neighbours in the list work at the same time, and within a group each takes its turn.
  void load() {
    const std::size_t hosts = hosts_.size() - 1;
    const std::size_t groups = std::max<std::size_t>(hosts / (kPeers + 1), 1);
    for (std::size_t turn = 0; turn * groups < hosts; ++turn) {
      std::vector<Probe> probes;
      std::vector<HostReport*> measured;
      for (std::size_t group = 0; group < groups; ++group) {
        const std::size_t begin = 1 + group * hosts / groups;
        const std::size_t end = 1 + (group + 1) * hosts / groups;
        const std::size_t from = begin + turn;
        if (from >= end) continue;
        const wire::ProbeRequest request = load_for(from, begin, end);
        if (request.load().peers().empty()) continue;
        probes.push_back({hosts_[from].index, request});
        measured.push_back(hosts_[from].report);
      }
      const std::vector<wire::ProbeResult> results = runner_.run(probes, timeout_);
      for (std::size_t index = 0; index < results.size(); ++index)
        note_rates(*measured[index], results[index]);
    }
  }

 private:
  struct Target {
    std::size_t host;
    const wire::ProbeAddress* address;
  };

  // The scheduler, and then the hosts that follow in the list.
  std::vector<Target> targets_of(std::size_t from) const {
    std::vector<Target> targets;
    const std::size_t hosts = hosts_.size() - 1;
    for (std::size_t step = 0; step < hosts; ++step) {
      const std::size_t to = step == 0 ? 0 : 1 + (from - 1 + step) % hosts;
      for (const wire::ProbeAddress& address : hosts_[to].ports) {
        if (targets.size() < kMostTargets) targets.push_back({to, &address});
      }
    }
    return targets;
  }

  void note_contacts(std::size_t from, const std::vector<Target>& targets,
                     const wire::ProbeResult& result) {
    constexpr std::size_t kMostListed = 3;
    HostReport& host = *hosts_[from].report;
    host.problems.insert(host.problems.end(), result.problems().begin(), result.problems().end());
    std::vector<double> trips;
    std::vector<std::string> failures;
    for (int index = 0; index < std::min<int>(result.contacts_size(), std::ssize(targets));
         ++index) {
      const wire::ProbeResult::Contact& contact = result.contacts(index);
      const auto [to, address] = targets[index];
      if (!contact.error().empty()) {
        failures.push_back(fmt::format(
            "{} at {} ({})", to == 0 ? "the scheduler" : hosts_[to].report->name,
            Endpoint{address->host(), static_cast<std::uint16_t>(address->port())}.text(),
            contact.error()));
      } else if (hosts_[to].loopback != hosts_[from].loopback) {
        trips.push_back(contact.round_trip_seconds());
        open_.emplace(std::pair(from, to), address);
      }
    }
    std::ranges::sort(trips);
    if (!trips.empty()) host.round_trip = Seconds(trips[trips.size() / 2]);
    if (failures.empty()) return;
    if (const std::size_t count = failures.size(); count > kMostListed) {
      failures.resize(kMostListed);
      failures.push_back(fmt::format("{} more", count - kMostListed));
    }
    host.problems.push_back(
        fmt::format("it cannot reach {}.\n  Open the job's ports on every host, or choose another "
                    "network with --interface.",
                    format_list(failures)));
  }

  wire::ProbeRequest load_for(std::size_t from, std::size_t begin, std::size_t end) const {
    wire::ProbeRequest request = common_;
    std::set<std::string> used;
    const auto consider = [&](std::size_t to) {
      const auto link = open_.find({from, to});
      if (link != open_.end() && used.size() < kPeers && used.insert(hosts_[to].loopback).second)
        *request.mutable_load()->add_peers() = *link->second;
    };
    for (std::size_t to = begin; to < end; ++to) consider(to);
    // Only where it is free: no other group may be using it.
    if (end - begin + 1 == hosts_.size()) consider(0);
    return request;
  }

  static void note_rates(HostReport& host, const wire::ProbeResult& result) {
    for (const std::string& problem : result.problems())
      host.problems.push_back("measuring its link failed: " + problem);
    if (result.cores() == 0 || !result.problems().empty()) return;
    host.sends = result.sent_bytes_per_second();
    host.receives = result.received_bytes_per_second();
    if (*host.sends == 0 || *host.receives == 0)
      host.problems.emplace_back(
          "it connects, but no large packet gets through.\n  Give all hosts and switches the same "
          "MTU.");
  }

  std::span<const ListeningHost> hosts_;
  const wire::ProbeRequest& common_;
  ProbeRunner& runner_;
  Seconds timeout_;
  // Links that work, from one host to another.
  std::map<std::pair<std::size_t, std::size_t>, const wire::ProbeAddress*> open_;
};

}  // namespace

void check_links(std::span<const ListeningHost> hosts, const wire::ProbeRequest& common,
                 ProbeRunner& runner, Seconds timeout) {
  LinkCheck check(hosts, common, runner, timeout);
  check.reach();
  check.load();
}

}  // namespace paceline
