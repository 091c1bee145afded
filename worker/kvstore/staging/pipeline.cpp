#include "worker/kvstore/staging/pipeline.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "common/base/error.h"
#include "common/base/random.h"
#include "proto/control.pb.h"

namespace paceline {
namespace {

bool waits_for_device(const KeyCall& call) {
  return std::ranges::any_of(call.values, std::identity(), &TensorView::ready) ||
         std::ranges::any_of(call.outputs, std::identity(), &MutableTensorView::ready);
}

}  // namespace

Pipeline::Pipeline(bool reduces_on_device, const Arena& arena, const KeyTable& keys,
                   TransferSender& sender, Owner& owner, std::shared_ptr<Accounts> accounts)
    : keys_(&keys),
      sender_(&sender),
      owner_(&owner),
      accounts_(std::move(accounts)),
      staging_(reduces_on_device, arena, lanes_, residuals_),
      resident_(lanes_),
      committer_({this, &mutex_, sender_, &accounts_->activity(), &residuals_, &resident_},
                 lanes_) {}

void Pipeline::stop() {
  committer_.detach_tickets();
  thread_.stop();
  {
    const std::lock_guard lock(mutex_);
    committer_.drop_calls();
  }
  lanes_.drain();
}

void Pipeline::post(int priority, std::function<void()> stage) {
  thread_.post(priority, [this, stage = std::move(stage)] {
    if (const std::lock_guard lock(mutex_); cancelled_) return;
    try {
      stage();
    } catch (const std::exception&) {
      owner_->on_failure(std::current_exception());
    }
  });
}

void Pipeline::after(const BusyStreams& streams, int priority, std::function<void()> stage) {
  if (streams.empty()) return stage();
  const auto step = [left = std::make_shared<std::size_t>(streams.size()),
                     stage = std::move(stage)](const std::string& failure) {
    if (!failure.empty()) throw Error(failure);
    if (--*left == 0) stage();
  };
  for (Stream* stream : streams) {
    stream->then([this, priority, step](const std::string& failure) {
      post(priority, [step, failure] { step(failure); });
    });
  }
}

void Pipeline::await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready) {
  if (!failure_ && !ready()) {
    const auto waiting = accounts_->wait(Wait::kExchange);
    accounts_->activity().await([&](Seconds timeout) {
      return changed_.wait_for(lock, timeout, [&] { return failure_ || ready(); });
    });
  }
  if (failure_) std::rethrow_exception(failure_);
}

Ticket Pipeline::submit(std::vector<KeyCall> key_calls, const std::optional<WholeStep>& step) {
  std::erase_if(key_calls, [](const KeyCall& key_call) { return key_call.key->count == 0; });
  if (key_calls.empty()) return {};
  const auto call = std::make_shared<Call>();
  const auto resident =
      std::stable_partition(key_calls.begin(), key_calls.end(),
                            [](const KeyCall& key_call) { return !key_call.resident; });
  call->exchanged = resident - key_calls.begin();
  call->priority = std::numeric_limits<int>::min();
  for (const KeyCall& key_call : key_calls) {
    call->priority = std::max(call->priority, key_call.request.priority);
  }
  call->key_calls = std::move(key_calls);
  call->form_groups();
  const KeyRequest& first = call->key_calls.front().request;
  call->times = accounts_->begin_call(first.key, first.pushes());

  const auto has_room = [&](const KeyCall& key_call) {
    const auto queue = queues_.find(key_call.key->number);
    return queue == queues_.end() || queue->second.size() < kMostCallsPerKey;
  };
  std::unique_lock lock(mutex_);
  await(lock, [&] { return std::ranges::all_of(call->key_calls, has_room); });
  std::optional<WholeStep> needed = committer_.admit(call, step);
  Ticket ticket(
      call->promise.get_future().share(), call->times,
      call->exchanged == 0 ? call->queued.emplace().get_future().share() : Ticket::Queued(),
      std::move(needed));
  for (const KeyCall& key_call : call->key_calls) {
    auto& queue = queues_[key_call.key->number];
    if (!queue.empty()) ++call->blocked;
    queue.push_back(call);
  }
  if (call->blocked == 0) schedule(call);
  accounts_->activity().note_move();
  return ticket;
}

// A device runs far behind its caller, and a stream's waits are served in the order queued. So
// calls that wait for one begin in the order made: an urgent one whose values come late would
// otherwise hold up those that are ready.
void Pipeline::schedule(const CallPtr& call) {
  const bool in_order = std::ranges::any_of(call->key_calls, waits_for_device);
  post(in_order ? kAtOnce - 1 : call->priority, [this, call] { begin(call); });
}

void Pipeline::begin(const CallPtr& call) {
  call->times->begun();
  if (!call->exchanged_keys().empty()) {
    after(staging_.hold(call->exchanged_keys()), call->priority, [this, call] { gather(call); });
  }
  if (call->resident_keys().empty()) return;
  if (call->step) return committer_.hold_resident(call);
  update_resident(call);
}

void Pipeline::update_resident(const CallPtr& call) {
  const BusyStreams busy = resident_.begin(call->resident_keys());
  if (call->queued) {
    call->events = std::make_shared<DeviceEvents>(lanes_.mark(busy));
    std::exchange(call->queued, std::nullopt)->set_value(call->events);
  }
  after(busy, call->priority, [this, call] { end_resident(call); });
}

void Pipeline::end_resident(const CallPtr& call) {
  resident_.end(call->resident_keys());
  end_branch(call);
}

void Pipeline::gather(const CallPtr& call) {
  const BusyStreams waiting = staging_.begin(call->exchanged_keys());
  if (call->step) committer_.prepare_exchange(*call);
  for (Group& group : call->groups) {
    BusyStreams busy = waiting;
    staging_.begin_gather(group.slices, busy);
    after(busy, call->priority, [this, call, &group] { send(call, group); });
  }
}

void Pipeline::send(const CallPtr& call, Group& group) {
  std::vector<Transfer> transfers;
  transfers.reserve(group.slices.size());
  for (const KeySlice& slice : group.slices) transfers.push_back(staging_.end_gather(slice));
  if (call->step) transfers = StepCommitter::hold(group, std::move(transfers));
  if (--call->unsent == 0) call->times->sent();
  {
    const std::lock_guard lock(mutex_);
    group.sent = true;
    accounts_->activity().note_move();
  }
  sender_->start(std::move(transfers));
}

void Pipeline::on_finished(std::vector<SliceId> slices) {
  const std::lock_guard lock(mutex_);
  if (cancelled_) return;
  accounts_->activity().note_move();
  for (const SliceId slice : slices) {
    const CallPtr call = queues_.at(slice.key).front();
    const Call::Place place = call->awaited.at(slice);
    call->awaited.erase(slice);
    if (place.pushes) answered_pushes_ += derive_seed(slice.key, slice.index);
    Group& group = call->groups[place.group];
    if (--group.in_flight > 0) continue;
    if (call->step) {
      committer_.note_held(call->step);
      continue;
    }
    if (--call->unanswered == 0) call->times->answered();
    post(call->priority, [this, call, &group] { scatter(call, group); });
  }
}

void Pipeline::scatter(const CallPtr& call, const Group& group) {
  after(staging_.scatter(group.slices), call->priority, [this, call] { end_branch(call); });
}

void Pipeline::end_branch(const CallPtr& call) {
  const std::lock_guard lock(mutex_);
  if (--call->branches > 0) return;
  for (const KeyCall& key_call : call->key_calls) {
    auto& queue = queues_.at(key_call.key->number);
    queue.pop_front();
    if (queue.empty()) {
      queues_.erase(key_call.key->number);
    } else if (const CallPtr next = queue.front(); --next->blocked == 0) {
      schedule(next);
    }
  }
  if (queues_.empty() && on_idle_) post(kAtOnce, std::exchange(on_idle_, nullptr));
  call->events.reset();
  call->finished = true;
  call->times->done();
  call->promise.set_value(call->skipped);
  if (call->key_calls.front().request.pushes()) has_pushed_.store(true, std::memory_order_relaxed);
  accounts_->activity().note_move();
  changed_.notify_all();
}

Ticket Pipeline::commit(const WholeStep& step, const CommitOptions& options) {
  validate(options);
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  return committer_.commit(step, options);
}

void Pipeline::commit_own_step() {
  const std::lock_guard lock(mutex_);
  committer_.commit_own();
}

void Pipeline::discard_open_steps() {
  const std::lock_guard lock(mutex_);
  committer_.discard_open_named_steps();
}

void Pipeline::cancel(std::exception_ptr failure) {
  if (const std::lock_guard lock(mutex_); std::exchange(cancelled_, true)) return;
  thread_.post(kAtOnce, [this, failure = std::move(failure)] {
    lanes_.drain();
    const std::lock_guard lock(mutex_);
    failure_ = failure;
    std::set<CallPtr> calls;
    for (const auto& [key, queue] : queues_) calls.insert(queue.begin(), queue.end());
    for (const CallPtr& call : calls) {
      call->events.reset();
      if (call->queued) call->queued->set_exception(failure);
      call->promise.set_exception(failure);
    }
    queues_.clear();
    committer_.cancel(failure);
    changed_.notify_all();
  });
}

void Pipeline::wait_all() {
  commit_own_step();
  std::unique_lock lock(mutex_);
  if (!cancelled_ && committer_.has_open_named_steps()) {
    fail(
        "cannot wait for all pushes, since some are in a step that is not committed yet.\n  Commit "
        "that step first.");
  }
  std::vector<CallPtr> last_calls;
  last_calls.reserve(queues_.size());
  for (const auto& [key, queue] : queues_) last_calls.push_back(queue.back());
  await(lock, [&] {
    while (!last_calls.empty() && last_calls.back()->finished) last_calls.pop_back();
    return !cancelled_ && last_calls.empty();
  });
}

bool Pipeline::when_idle(std::function<void()> action) {
  commit_own_step();
  const std::lock_guard lock(mutex_);
  // Calls that were cancelled have not taken effect.
  if (queues_.empty() && !cancelled_) return false;
  on_idle_ = std::move(action);
  return true;
}

std::uint64_t Pipeline::describe(bool in_rounds, wire::Activity& report) {
  using Open = wire::Activity::Call;
  const std::lock_guard lock(mutex_);
  std::map<std::uint32_t, Open::Kind> kinds;  // by key
  std::set<const Call*> seen;
  for (const auto& [key, queue] : queues_) {
    const Call& call = *queue.front();
    if (call.blocked > 0 || !seen.insert(&call).second) continue;
    // Each group ends its branch once its reply has reached the outputs. One whose sums are held
    // waits for the rest of its step.
    const bool waits_for_step = call.step && !call.step->is_ready();
    const auto travelling = std::ranges::count_if(call.groups, [&](const Group& group) {
      return group.sent && (group.in_flight > 0 || waits_for_step);
    });
    if (std::cmp_greater(call.branches, travelling)) kinds[key] = Open::DEVICE;
    for (const auto& [slice, place] : call.awaited) {
      if (call.groups[place.group].sent)
        kinds.try_emplace(slice.key, in_rounds && place.pushes ? Open::PUSH : Open::SERVERS);
    }
  }
  for (const auto& [key, kind] : kinds) {
    Open& open = *report.add_calls();
    open.set_kind(kind);
    const std::string& name = keys_->info(key).name;
    open.set_name(kind == Open::SERVERS ? fmt::format("key '{}'", name) : name);
  }
  return in_rounds ? answered_pushes_ : 0;
}

void Pipeline::visit_resident(const std::function<void(ResidentKeys&)>& visit) {
  // A stage that has not begun when the job fails never does.
  bool done = false;
  post(kAtOnce, [&] {
    visit(resident_);
    const std::lock_guard lock(mutex_);
    done = true;
    changed_.notify_all();
  });
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_ || done; });
  if (failure_) std::rethrow_exception(failure_);
}

std::vector<States> Pipeline::copy_state() {
  std::vector<States> packets;
  visit_resident([&](ResidentKeys& resident) {
    residuals_.copy_to(packets);
    resident.copy_to(packets);
  });
  return packets;
}

void Pipeline::restore_state(States states, std::function<void()> done) {
  post(kAtOnce, [this, states = std::move(states), done = std::move(done)] {
    const KeyInfo& key = keys_->info(states.header.key());
    if (states.header.residual()) {
      residuals_.restore(key, states);
    } else if (key.home != nullptr) {
      resident_.restore(key, states);
    }
    done();
  });
}

}  // namespace paceline
