#include "worker/kvstore/calls/job_membership.h"

#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

constexpr std::size_t kLongestState = std::size_t{1} << 20;  // bytes

void check_size(const std::string& state) {
  if (state.size() > kLongestState) {
    fail("a program's state has {} bytes; the limit is {}", state.size(), kLongestState);
  }
}

Terms terms_of(const wire::Terms& terms) {
  Terms decoded{.generation = terms.generation(),
                .step = terms.step(),
                .members = static_cast<int>(terms.members()),
                .place = static_cast<int>(terms.place()),
                .members_before = static_cast<int>(terms.members_before()),
                .joined = terms.joined(),
                .state = terms.program_state(),
                .checkpoint = terms.stop() || terms.checkpoint(),
                .stop = terms.stop(),
                .repeat_validation = terms.repeat_validation(),
                .next_lease = terms.next_lease(),
                .open_leases = {terms.open_leases().begin(), terms.open_leases().end()}};
  for (const wire::Terms::Debt& debt : terms.lost()) {
    decoded.lost.push_back(
        {static_cast<int>(debt.rank()), static_cast<int>(debt.place()), debt.first_step()});
  }
  return decoded;
}

wire::Activity::Call checkpoint_call(std::uint64_t number) {
  wire::Activity::Call call;
  call.set_kind(wire::Activity::Call::CHECKPOINT);
  call.set_number(number);
  return call;
}

}  // namespace

JobMembership::JobMembership(JobConnection& job, Pipeline& pipeline, Describer other_calls)
    : job_(&job),
      pipeline_(&pipeline),
      other_calls_(std::move(other_calls)),
      members_(static_cast<int>(job.welcome().workers())),
      place_(static_cast<int>(job.welcome().rank())),
      joining_(job.welcome().joining()) {}

void JobMembership::require_entered(std::string_view what) const {
  if (joining_) fail("a worker that joins a running job must call regroup before it {}", what);
}

void JobMembership::note_push() {
  if (job_->welcome().min_workers() == 0) return;
  const std::lock_guard lock(noting_);
  if (std::exchange(noted_, true)) return;
  wire::ToScheduler message;
  message.mutable_exchanging();
  job_->tell(std::move(message));
}

void JobMembership::note_local_steps(bool leased) {
  const std::lock_guard lock(loop_);
  sender_.queue_without_limit();
  if (leased && !leases_ahead_) leases_ahead_ = std::make_unique<LeaseQueue>(*job_);
}

bool JobMembership::begin_step(std::uint64_t step) {
  const std::lock_guard lock(loop_);
  if (joining_) return false;
  wire::ToScheduler message;
  if (!std::exchange(stepping_, true)) {
    message.mutable_stepping();
    job_->tell(message);
  }
  if (!job_->guarded([&] { return job_->status().begin_step(step); })) return false;
  if (!max_staleness_) return true;
  pipeline_->wait_all();
  job_->tables().wait(TableCalls::Which::kChanges);
  message.mutable_permit_request()->set_max_staleness(*max_staleness_);
  return job_->ask(std::move(message)).permit().granted();
}

Terms JobMembership::regroup(std::uint64_t step, std::string state, bool defers_joiners) {
  check_size(state);
  const std::lock_guard lock(loop_);
  pipeline_->wait_all();
  job_->tables().wait();
  job_->collectives().wait_all();
  wire::ToScheduler message;
  wire::Arrival& arrival = *message.mutable_arrival() = std::exchange(next_arrival_, {});
  arrival.set_step(step);
  arrival.set_defers_joiners(defers_joiners);
  arrival.set_program_state(std::move(state));
  arrival.set_checkpoints_taken(checkpoints_taken_);
  wire::Activity open;
  const std::uint64_t ended = describe_calls(open);
  const wire::Terms terms = job_->ask(std::move(message)).terms();
  if (leases_ahead_) leases_ahead_->forget();
  {
    const std::lock_guard counting(counting_);
    const bool quiet = describe_calls(open) == ended && open.calls().empty();
    ended_before_ = quiet ? std::optional(ended) : std::nullopt;
    job_->accounts()->activity().note_move();
  }
  members_ = static_cast<int>(terms.members());
  place_ = static_cast<int>(terms.place());
  joining_ = false;
  regrouped_ = true;
  if (terms.joined()) checkpoints_taken_ = terms.checkpoints_taken();
  const std::lock_guard noting(noting_);
  noted_ = false;
  return terms_of(terms);
}

std::optional<std::uint64_t> JobMembership::lease(std::optional<std::uint64_t> limit) {
  if (leases_ahead_) {
    if (!limit) fail("a job with leased local steps hands out only batches, through lease_below");
    return leases_ahead_->take(*limit);
  }
  if (limit && !job_->type().async) fail("only an async store leases batches");
  wire::ToScheduler message;
  wire::LeaseRequest& request = *message.mutable_lease_request();
  if (limit) request.set_limit(*limit);
  const wire::Lease lease = job_->ask(std::move(message), Wait::kExchange).lease();
  return lease.none() ? std::nullopt : std::optional(lease.number());
}

void JobMembership::start_leases(std::uint64_t next, std::span<const std::uint64_t> open) {
  const std::lock_guard lock(loop_);
  if (!job_->type().async && !leases_ahead_) fail("only an async store leases batches");
  next_arrival_.set_next_lease(next);
  next_arrival_.mutable_open_leases()->Assign(open.begin(), open.end());
}

void JobMembership::set_max_staleness(std::uint64_t updates) {
  if (!job_->type().async) fail("only an async store has staleness to bound");
  const std::lock_guard lock(loop_);
  max_staleness_ = updates;
}

std::uint64_t JobMembership::describe_calls(wire::Activity& report) const {
  const bool in_rounds = !job_->type().async;
  return pipeline_->describe(in_rounds, report) + job_->tables().describe(in_rounds, report) +
         job_->collectives().describe(report) + other_calls_(report);
}

void JobMembership::describe(wire::Activity& report) const {
  const std::lock_guard lock(counting_);
  const std::uint64_t ended = describe_calls(report);
  if (ended_before_) report.set_finished(ended - *ended_before_);
  report.set_checkpoints(checkpoints_taken_);
  if (!job_->status().has_gathered(report.checkpoints()))
    *report.add_calls() = checkpoint_call(report.checkpoints());
}

void JobMembership::await_checkpoint(bool to_leave) {
  using Part = wire::CheckpointPart;
  const std::uint64_t number = checkpoints_taken_;
  if (!job_->status().has_gathered(number)) {
    wire::ToScheduler message;
    message.mutable_checkpoint()->set_number(number);
    message.mutable_checkpoint()->set_waiting(!to_leave  ? Part::TO_GO_ON
                                              : changed_ ? Part::TO_LEAVE
                                                         : Part::TO_LEAVE_AT_CUT);
    job_->cluster().tell(std::move(message));
  }
  const wire::Activity::Call call = checkpoint_call(number);
  const Activity::Question question(job_->accounts()->activity(), call);
  job_->status().await_gathered(number);
}

void JobMembership::write_state(const std::string& name, std::span<const std::byte> bytes) {
  check_state_name(name);
  if (!job_->welcome().checkpoints().enabled()) return;
  require_entered("takes a checkpoint");
  const std::lock_guard lock(loop_);
  const Accounts::Waiting waiting = job_->accounts()->wait(Wait::kCheckpoint);
  job_->guarded([&] {
    await_checkpoint(false);
    sender_.write_state(checkpoints_taken_ + 1, name, bytes);
  });
}

void JobMembership::checkpoint(std::uint64_t step, std::string program_state) {
  check_size(program_state);
  if (!job_->welcome().checkpoints().enabled()) return;
  require_entered("takes a checkpoint");
  const std::lock_guard lock(loop_);
  pipeline_->wait_all();
  job_->tables().wait(TableCalls::Which::kChanges);
  const Accounts::Waiting waiting = job_->accounts()->wait(Wait::kCheckpoint);
  job_->guarded([&] {
    await_checkpoint(false);
    const std::uint64_t number = ++checkpoints_taken_;
    changed_ = false;
    job_->cluster().mark_snapshot(number);
    sender_.finish(number, step, std::move(program_state), pipeline_->copy_state());
  });
}

}  // namespace paceline
