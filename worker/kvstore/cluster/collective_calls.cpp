#include "worker/kvstore/cluster/collective_calls.h"

#include <set>
#include <utility>

#include "common/base/error.h"
#include "common/base/random.h"
#include "proto/control.pb.h"

namespace paceline {

void CollectiveCalls::connect(int servers, bool with_backups, std::shared_ptr<Wakeup> wakeup) {
  const std::lock_guard lock(mutex_);
  client_.emplace(servers, with_backups);
  wakeup_ = std::move(wakeup);
}

template <typename Values>
Ticket CollectiveCalls::begin(wire::Collective call, Values values) {
  std::unique_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  Pending& pending = pending_[client_.value().start(call, std::move(values))];
  pending.call = std::move(call);
  pending.future = pending.promise.get_future().share();
  Ticket ticket(pending.future, times_);
  times_->activity().note_move();
  lock.unlock();
  wakeup_->signal();
  return ticket;
}

Ticket CollectiveCalls::start(wire::Collective call, std::span<std::byte> buffer) {
  return begin(std::move(call), buffer);
}

Ticket CollectiveCalls::start(wire::Collective call, RowsToSum rows) {
  return begin(std::move(call), std::move(rows));
}

void CollectiveCalls::wait_all() {
  std::unique_lock lock(mutex_);
  // Not for those that other threads go on making.
  const std::uint64_t last = pending_.empty() ? 0 : pending_.rbegin()->first;
  while (!pending_.empty() && pending_.begin()->first <= last) {
    const std::shared_future<bool> oldest = pending_.begin()->second.future;
    lock.unlock();
    {
      const Accounts::Waiting waiting = times_->wait();
      times_->activity().await(
          [&](Seconds timeout) { return oldest.wait_for(timeout) == std::future_status::ready; });
    }
    lock.lock();
  }
  if (failure_) std::rethrow_exception(failure_);
}

void CollectiveCalls::cancel(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = failure;
  for (auto& [number, pending] : pending_) pending.promise.set_exception(failure_);
  pending_.clear();
}

void CollectiveCalls::begin_epoch(int server) {
  const std::lock_guard lock(mutex_);
  client_.value().begin_epoch(server);
}

std::optional<Packet<wire::ToServer>> CollectiveCalls::next_request(int server) {
  const std::lock_guard lock(mutex_);
  if (pending_.empty()) return std::nullopt;
  return client_.value().next_request(server);
}

void CollectiveCalls::receive(int server, const Packet<wire::ToWorker>& packet) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  const std::optional<CollectiveClient::Finished> finished =
      client_.value().receive(server, packet);
  if (finished) end(*finished);
  times_->activity().note_move();
}

void CollectiveCalls::end(const CollectiveClient::Finished& finished) {
  Pending pending = std::move(pending_.extract(finished.number).mapped());
  if (!pending.call.partial()) {
    // Workers may be of different builds, so this is no std::hash.
    std::uint64_t hash = ~std::uint64_t{0};
    for (const char letter : pending.call.name())
      hash = derive_seed(hash, static_cast<std::uint8_t>(letter));
    ended_ += hash;
  }
  if (!finished.root_lost) return pending.promise.set_value(false);
  pending.promise.set_exception(std::make_exception_ptr(
      RootLost(fmt::format("the job lost the root of {} before it had sent all its bytes.\n  "
                           "Regroup, and broadcast again.",
                           name_of(pending.call)))));
}

std::uint64_t CollectiveCalls::describe(wire::Activity& report) const {
  const std::lock_guard lock(mutex_);
  std::set<std::string_view> names;
  for (const auto& [number, pending] : pending_) {
    // The later calls of a name wait for the first.
    if (!names.insert(pending.call.name()).second) continue;
    wire::Activity::Call& open = *report.add_calls();
    open.set_kind(pending.call.partial() ? wire::Activity::Call::SERVERS
                                         : wire::Activity::Call::COLLECTIVE);
    open.set_name(name_of(pending.call));
  }
  return ended_;
}

bool CollectiveCalls::idle() const {
  const std::lock_guard lock(mutex_);
  return pending_.empty();
}

}  // namespace paceline
