#include "scheduler/verdict/job_accounts.h"

#include <algorithm>
#include <limits>

namespace paceline::verdict {
namespace {

// A worker's first step is never timed, nor its next two unless they come this late.
constexpr std::uint64_t kWarmUpSteps = 3;
constexpr double kWarmUpSeconds = 10;
constexpr std::uint64_t kDisturbedSteps = 3;
// Bounds memory when some workers never report.
constexpr std::size_t kMostOpenSteps = 16384;
// A stretch with fewer steps is not judged if there was a longer one.
constexpr double kTellingSteps = 10;

// Accounts come from other programs, and one wild number would spoil every sum.
double sane(double value) { return value > 0 && value < 1e15 ? value : 0; }

wire::StepTimes sane(wire::StepTimes times) {
  auto left = static_cast<float>(sane(times.seconds()));
  const auto take = [&](float wait) {
    const float part = std::min(left, static_cast<float>(sane(wait)));
    left -= part;
    return part;
  };
  times.set_seconds(left);
  times.set_input(take(times.input()));
  times.set_copies(take(times.copies()));
  times.set_exchange(take(times.exchange()));
  times.set_peers(take(times.peers()));
  times.set_checkpoint(take(times.checkpoint()));
  return times;
}

double own_work(const wire::StepTimes& times) {
  return double{times.seconds()} - times.exchange() - times.peers();
}

void add_links(std::map<int, LinkSums>& links, const wire::Account& account,
               bool to_backups = false) {
  constexpr std::uint32_t kMostRanks = 1 << 16;
  for (const wire::LinkAccount& link : account.links()) {
    if (link.peer() >= kMostRanks || link.to_backup() != to_backups) continue;
    LinkSums& sums = links[static_cast<int>(link.peer())];
    sums.bytes_sent += static_cast<double>(link.bytes_sent());
    sums.bytes_received += static_cast<double>(link.bytes_received());
    sums.limited += sane(link.limited());
  }
}

void add_loader(wire::InputAccount& sums, const wire::InputAccount& more) {
  const wire::InputAccount before = std::exchange(sums, more);
  sums.set_samples(before.samples() + more.samples());
  sums.set_bytes(before.bytes() + more.bytes());
  sums.set_active(before.active() + sane(more.active()));
  sums.set_occupied(before.occupied() + sane(more.occupied()));
  sums.set_blocked(before.blocked() + sane(more.blocked()));
  sums.set_working(before.working() + sane(more.working()));
}

void add_encryption(wire::EncryptionAccount& sums, const wire::Account& account) {
  if (!account.has_encryption()) return;
  const double before = sums.working();
  sums = account.encryption();
  sums.set_working(before + sane(sums.working()));
}

double mean_of(const Period& period, double WorkerSums::*field) {
  double sum = 0;
  double count = 0;
  for (const auto& [rank, worker] : period.workers) {
    sum += worker.*field;
    count += worker.steps > 0 ? 1 : 0;
  }
  return count > 0 ? sum / count : 0;
}

}  // namespace

double Period::steps() const { return mean_of(*this, &WorkerSums::steps); }
double Period::seconds() const { return mean_of(*this, &WorkerSums::seconds); }

void JobAccounts::worker_entered(int rank) {
  begin_stretch();
  workers_[rank] = {};
}

void JobAccounts::worker_gone(int rank) {
  if (workers_.erase(rank) == 0) return;
  begin_stretch();
  settle_complete_steps();
}

void JobAccounts::begin_stretch() {
  if (&stretch() == &stretch_) earlier_stretch_ = std::move(stretch_);
  stretch_ = {};
  begin_window();
  for (auto& [rank, worker] : workers_) worker.disturbed = worker.steps > 0;
}

const Period& JobAccounts::stretch() const {
  return stretch_.steps() >= std::min(kTellingSteps, earlier_stretch_.steps()) ? stretch_
                                                                               : earlier_stretch_;
}

bool JobAccounts::window_is_whole() const {
  return std::ranges::all_of(workers_, [&](const auto& worker) {
    const auto sums = window_.workers.find(worker.first);
    return sums != window_.workers.end() && sums->second.steps > 0;
  });
}

void JobAccounts::add_worker(int rank, const wire::Account& account) {
  const auto found = workers_.find(rank);
  if (found == workers_.end()) return;
  Worker& worker = found->second;
  if (account.input().has_trial()) worker.trial = account.input().trial();
  if (worker.steps > 0) {
    for_periods([&](Period& period) {
      WorkerSums& sums = period.workers[rank];
      add_links(sums.links, account);
      if (sums.steps > 0 || worker.steps >= kWarmUpSteps) add_encryption(sums.encryption, account);
      if (!account.has_input()) return;
      add_loader(sums.loader, account.input());
      *sums.loader.mutable_trial() = worker.trial;
    });
  }
  // One step has waited for a silent worker to be given up, or for a new one to come. Steps are
  // reported late, so it may be after this account.
  if (!account.steps().empty() && std::exchange(worker.disturbed, false)) {
    worker.calm_from = worker.steps + account.steps().size() + kDisturbedSteps;
  }
  for (const wire::StepTimes& times : account.steps()) add_step(rank, worker, sane(times));
  settle_complete_steps();
}

void JobAccounts::add_step(int rank, Worker& worker, const wire::StepTimes& times) {
  const bool warm = (worker.steps >= kWarmUpSteps || worker.seconds >= kWarmUpSeconds) &&
                    worker.steps >= worker.calm_from;
  ++worker.steps;
  worker.seconds += times.seconds();
  stepped_ = true;
  // A step whose number does not rise cannot be matched with the others'.
  if (async_ || times.step() < worker.next_step) return settle({{{rank, times}}, warm});
  worker.next_step = std::max(times.step(), times.step() + 1);
  OpenStep& step = open_[times.step()];
  if (std::ssize(step.workers) <= std::ssize(workers_)) step.workers.emplace_back(rank, times);
  step.warm = step.warm && warm;
}

void JobAccounts::settle_complete_steps() {
  std::uint64_t reached = std::numeric_limits<std::uint64_t>::max();
  for (const auto& [rank, worker] : workers_) reached = std::min(reached, worker.next_step);
  while (!open_.empty() && (open_.begin()->first < reached || open_.size() > kMostOpenSteps)) {
    settle(open_.extract(open_.begin()).mapped());
  }
}

void JobAccounts::close() {
  for (const auto& [number, step] : std::exchange(open_, {})) settle(step);
}

void JobAccounts::settle(const OpenStep& step) {
  if (!step.warm) return;
  double shortest_wait = std::numeric_limits<double>::max();
  // A collective takes time even when nobody is late, and that is part of the program's work.
  double collectives = step.workers.size() > 1 ? std::numeric_limits<double>::max() : 0;
  double longest_work = 0;
  for (const auto& [rank, times] : step.workers) {
    shortest_wait = std::min<double>(shortest_wait, times.exchange());
    collectives = std::min<double>(collectives, times.peers());
    longest_work = std::max(longest_work, own_work(times));
  }
  for_periods([&](Period& period) {
    for (const auto& [rank, times] : step.workers) {
      if (&period != &run_ && !is_present(rank)) continue;
      WorkerSums& sums = period.workers[rank];
      sums.steps += 1;
      sums.samples += static_cast<double>(times.samples());
      sums.seconds += times.seconds();
      sums.input += times.input();
      sums.copies += times.copies();
      sums.exchange += times.exchange();
      sums.peers += times.peers() - collectives;
      sums.checkpoint += times.checkpoint();
      sums.longer_wait += times.exchange() - shortest_wait;
      sums.shorter_work += longest_work - own_work(times);
    }
  });
}

void JobAccounts::add_server(int rank, const wire::Account& account) {
  Server& server = servers_[rank];
  const wire::ServerAccount& now = account.server();
  const wire::ServerAccount then = std::exchange(server.last, now);
  // The first account after the first step may still hold the traffic of init.
  if (!std::exchange(server.warm, stepped_)) return;
  const auto rise = [](auto from, auto to) {
    return sane(static_cast<double>(to) - static_cast<double>(from));
  };
  for_periods([&](Period& period) {
    ServerSums& sums = period.servers[rank];
    sums.seconds += sane(account.seconds());
    sums.busy += sane(now.busy());
    sums.working += std::min(sane(now.working()), sane(now.busy()));
    sums.pushes += rise(then.pushes(), now.pushes());
    sums.staleness_sum += rise(then.staleness_sum(), now.staleness_sum());
    sums.staleness_count += rise(then.staleness_count(), now.staleness_count());
    sums.staleness_most = static_cast<double>(now.staleness_most());
    sums.row_bytes_received += rise(then.row_bytes_received(), now.row_bytes_received());
    sums.row_bytes_sent += rise(then.row_bytes_sent(), now.row_bytes_sent());
    sums.cores = static_cast<int>(now.cores());
    add_links(sums.links, account);
    add_links(sums.backups, account, true);
    add_encryption(sums.encryption, account);
  });
}

}  // namespace paceline::verdict
