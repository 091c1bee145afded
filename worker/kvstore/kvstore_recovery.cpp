// The calls of KVStore by which a training loop regroups, takes checkpoints and stops.

#include <utility>

#include "common/base/error.h"
#include "worker/kvstore/accounts.h"
#include "worker/kvstore/control/terms_encoding.h"
#include "worker/kvstore/store_impl.h"

namespace paceline {
namespace {

constexpr std::size_t kLongestState = std::size_t{1} << 20;  // bytes

void check_size(const std::string& state) {
  if (state.size() > kLongestState) {
    fail("a program's state has {} bytes; the limit is {}", state.size(), kLongestState);
  }
}

}  // namespace

int KVStore::members() const { return impl_->members; }
int KVStore::place() const { return impl_->place; }
bool KVStore::joined_late() const { return impl_->welcome.welcome().joining(); }
int KVStore::min_workers() const {
  return static_cast<int>(impl_->welcome.welcome().min_workers());
}

int KVStore::planned_workers() const {
  const std::uint32_t planned = impl_->welcome.welcome().planned_workers();
  return planned > 0 ? static_cast<int>(planned) : num_workers();
}

bool KVStore::begin_step(std::uint64_t step) {
  if (impl_->joining) return false;
  wire::ToScheduler message;
  if (!std::exchange(impl_->stepping, true)) {
    message.mutable_stepping();
    impl_->tell(message);
  }
  if (!impl_->guarded([&] { return impl_->status.begin_step(step); })) return false;
  if (!impl_->max_staleness) return true;
  wait_all();
  message.mutable_permit_request()->set_max_staleness(*impl_->max_staleness);
  return impl_->ask(std::move(message)).permit().granted();
}

Terms KVStore::regroup(std::uint64_t step, std::string state) {
  check_size(state);
  wait_all();
  wire::ToScheduler message;
  wire::Arrival& arrival = *message.mutable_arrival() = std::exchange(impl_->next_arrival, {});
  arrival.set_step(step);
  arrival.set_program_state(std::move(state));
  arrival.set_checkpoints_taken(impl_->checkpoints_taken);
  const wire::Terms terms = impl_->ask(std::move(message)).terms();
  impl_->members = static_cast<int>(terms.members());
  impl_->place = static_cast<int>(terms.place());
  impl_->joining = false;
  if (terms.joined()) impl_->checkpoints_taken = terms.checkpoints_taken();
  return decode(terms);
}

std::optional<std::uint64_t> KVStore::lease_below(std::uint64_t limit) {
  if (!type().async) fail("only an async store leases batches");
  wire::ToScheduler message;
  message.mutable_lease_request()->set_limit(limit);
  const wire::Lease lease = impl_->ask(std::move(message), Wait::kExchange).lease();
  return lease.none() ? std::nullopt : std::optional(lease.number());
}

void KVStore::start_leases(std::uint64_t next, std::span<const std::uint64_t> open) {
  impl_->next_arrival.set_next_lease(next);
  impl_->next_arrival.mutable_open_leases()->Assign(open.begin(), open.end());
}

void KVStore::set_max_staleness(std::uint64_t updates) {
  if (!type().async) fail("only an async store has staleness to bound");
  impl_->max_staleness = updates;
}

bool KVStore::checkpoints() const { return impl_->welcome.welcome().checkpoints().enabled(); }

std::uint64_t KVStore::checkpoint_steps() const {
  return checkpoints() ? impl_->welcome.welcome().checkpoints().every_steps() : 0;
}

std::optional<Resumed> KVStore::resumed() const {
  const wire::CheckpointTerms& terms = impl_->welcome.welcome().checkpoints();
  if (!terms.resumed()) return std::nullopt;
  return Resumed{terms.step(), terms.program_state()};
}

void KVStore::checkpoint(std::uint64_t step, std::string program_state) {
  check_size(program_state);
  if (!checkpoints()) return;
  if (impl_->joining) fail("a worker that joins must call regroup before it takes a checkpoint");
  wait_all();
  const Accounts::Waiting waiting = accounts().wait(Wait::kCheckpoint);
  impl_->guarded([&] {
    impl_->status.await_gathered(impl_->checkpoints_taken);
    const std::uint64_t number = ++impl_->checkpoints_taken;
    impl_->cluster->mark_snapshot(number);
    for (auto& states : impl_->pipeline.copy_state()) {
      Packet<wire::ToScheduler> packet{.payloads = std::move(states.payloads)};
      packet.header.mutable_checkpoint()->set_number(number);
      *packet.header.mutable_checkpoint()->mutable_states() = std::move(states.header);
      impl_->cluster->send(std::move(packet));
    }
    wire::ToScheduler message;
    wire::CheckpointPart& last = *message.mutable_checkpoint();
    last.set_number(number);
    last.set_last(true);
    last.set_step(step);
    last.set_program_state(std::move(program_state));
    impl_->cluster->tell(std::move(message));
  });
}

void KVStore::request_stop(int signal) noexcept {
  if (impl_->status.stopped()) return;
  wire::ToScheduler message;
  message.mutable_stop_request()->set_signal(signal);
  impl_->cluster->tell(std::move(message));
}

bool KVStore::stop_requested() const { return impl_->status.stop_is_due(); }

double KVStore::stop_timeout() const {
  return checkpoints() ? impl_->welcome.welcome().checkpoints().stop_seconds() : 0;
}

}  // namespace paceline
