#include "worker/kvstore/accounts.h"

#include <algorithm>
#include <array>
#include <deque>
#include <mutex>
#include <optional>

#include "common/protocol/accounting.h"
#include "proto/accounts.pb.h"

namespace paceline {
namespace {

// Beyond this many waits in a step, the oldest are merged.
constexpr std::size_t kMostWaits = 4096;

using ByCause = std::array<Seconds, 5>;

// A stretch in which the devices had nothing to do.
struct Idle {
  Time end;
  ByCause causes{};
};

struct Stages {
  Time begun = Time::max();
  Time sent = Time::max();
  Time answered = Time::max();
};

wire::Span::Kind kind_of(Wait cause) {
  constexpr std::array kKinds{wire::Span::WAIT_INPUT, wire::Span::WAIT_COPIES,
                              wire::Span::WAIT_EXCHANGE, wire::Span::WAIT_PEERS,
                              wire::Span::WAIT_CHECKPOINT};
  return kKinds[static_cast<std::size_t>(cause)];
}

void encode(const InputTrial& trial, wire::InputTrial& out) {
  out.set_side(trial.side);
  out.set_packed_cost(trial.packed_cost);
  out.set_cached_cost(trial.cached_cost);
  out.set_cached_bytes(trial.cached_bytes);
  out.set_free_bytes(trial.free_bytes);
}

}  // namespace

struct Accounts::State {
  void add_span(wire::Span::Kind kind, Time begin, Time end, std::uint64_t number) {
    if (spans_left == 0) return;
    --spans_left;
    wire::Span& span = *account.add_spans();
    span.set_kind(kind);
    span.set_begin(begin.time_since_epoch().count());
    span.set_seconds(static_cast<float>((end - begin).count()));
    span.set_number(number);
  }

  // Enters the time from `counted` up to `end`.
  void count(Wait cause, Time end) {
    if (end <= counted) return;
    add_span(kind_of(cause), counted, end, 0);
    waited[static_cast<std::size_t>(cause)] += end - counted;
    idle.push_back({end});
    idle.back().causes[static_cast<std::size_t>(cause)] = end - std::exchange(counted, end);
    if (idle.size() <= kMostWaits) return;
    for (std::size_t i = 0; i < ByCause().size(); ++i) idle[1].causes[i] += idle[0].causes[i];
    idle.pop_front();
  }

  // Returns whether the account is due.
  bool end_step(std::uint64_t step, std::uint64_t samples, Seconds duration, Time now) {
    ByCause waits{};
    Seconds left = duration;
    for (; !idle.empty() && idle.front().end <= now; idle.pop_front()) {
      const Idle& stretch = idle.front();
      Seconds room = std::min(left, stretch.end - (now - duration));
      for (std::size_t i = 0; i < waits.size() && room > Seconds(0); ++i) {
        const Seconds part = std::min(stretch.causes[i], room);
        waits[i] += part;
        room -= part;
        left -= part;
      }
    }
    const auto seconds = [&](Wait cause) {
      return static_cast<float>(waits[static_cast<std::size_t>(cause)].count());
    };
    wire::StepTimes& times = *account.add_steps();
    times.set_step(step);
    times.set_samples(samples);
    times.set_seconds(static_cast<float>(duration.count()));
    times.set_input(seconds(Wait::kInput));
    times.set_copies(seconds(Wait::kCopies));
    times.set_exchange(seconds(Wait::kExchange));
    times.set_peers(seconds(Wait::kPeers));
    times.set_checkpoint(seconds(Wait::kCheckpoint));
    add_span(wire::Span::STEP, now - duration, now, step);
    // The first step goes by itself, so that its start-up costs can be left out.
    return ++steps == 1 || now - taken >= period;
  }

  std::mutex mutex;
  Seconds period = account_period(1);
  std::uint64_t spans_left = 0;
  wire::Account account;
  Time taken = Clock::now();
  std::uint64_t steps = 0;

  ByCause waited{};       // since the start
  std::deque<Idle> idle;  // since the last step ended
  Time counted;           // no wait counts before this: it was counted, or the devices were at work
  int device_work = 0;
  Stages last_call;
  Time last_call_ended;

  bool steps_are_reported = false;
  std::optional<Time> ended;  // the step that is reported next
  std::optional<std::uint32_t> first_key;
  Time first_key_pushed;
  std::uint64_t rounds = 0;
};

Accounts::Accounts() : state_(std::make_unique<State>()) {}
Accounts::~Accounts() = default;

void Accounts::begin(int workers, int servers, bool trace) {
  const std::lock_guard lock(state_->mutex);
  state_->period = account_period(workers);
  state_->spans_left = trace ? span_budget(workers + servers) : 0;
}

std::function<void(const std::string&)> Accounts::device_work() {
  const std::lock_guard lock(state_->mutex);
  ++state_->device_work;
  return [self = shared_from_this()](const std::string& /*failure*/) {
    State& state = *self->state_;
    const std::lock_guard inner(state.mutex);
    --state.device_work;
    state.counted = std::max(state.counted, Clock::now());
  };
}

void Accounts::add(const InputUsage& usage) {
  if (usage.cores == 0) return;
  const std::lock_guard lock(state_->mutex);
  wire::InputAccount& input = *state_->account.mutable_input();
  input.set_samples(input.samples() + usage.samples);
  input.set_bytes(input.bytes() + usage.bytes);
  input.set_active(input.active() + usage.active.count());
  input.set_occupied(input.occupied() + usage.occupied.count());
  input.set_blocked(input.blocked() + usage.blocked.count());
  input.set_working(input.working() + usage.working.count());
  input.set_cores(usage.cores);
  input.set_threads(usage.threads);
  input.set_data_samples(usage.data_samples);
  input.set_raw(usage.raw);
  input.set_cache_bytes(usage.cache_bytes);
  if (usage.trial) encode(*usage.trial, *input.mutable_trial());
}

void Accounts::step_ended(Time when) {
  const std::lock_guard lock(state_->mutex);
  state_->ended = when;
  state_->steps_are_reported = true;
}

Seconds Accounts::waited(Wait cause) const {
  const std::lock_guard lock(state_->mutex);
  return state_->waited[static_cast<std::size_t>(cause)];
}

std::shared_ptr<CallTimes> Accounts::begin_call(std::uint32_t first_key, bool pushes) {
  auto call = std::make_shared<CallTimes>(shared_from_this(), first_key);
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  if (!pushes || state.steps_are_reported || state.first_key.value_or(first_key) != first_key) {
    return call;
  }
  const Time now = Clock::now();
  const Seconds duration = now - std::exchange(state.first_key_pushed, now);
  if (std::exchange(state.first_key, first_key) &&
      state.end_step(state.rounds++, 0, duration, now)) {
    due_ = true;
  }
  return call;
}

void Accounts::end_call(const CallTimes& call, Time now) {
  const std::lock_guard lock(state_->mutex);
  state_->last_call_ended = now;
  const Stages& stages = state_->last_call = {call.begun_, call.sent_, call.answered_};
  if (stages.answered == Time::max() || stages.sent > stages.answered) return;
  state_->add_span(wire::Span::EXCHANGE, stages.sent, stages.answered, call.first_key_);
}

void Accounts::end_step(std::uint64_t step, std::uint64_t samples, Seconds duration, Time now) {
  const std::lock_guard lock(state_->mutex);
  state_->steps_are_reported = true;
  const Time end = std::exchange(state_->ended, std::nullopt).value_or(now);
  if (state_->end_step(step, samples, std::max(duration, Seconds(0)), end)) due_ = true;
}

void Accounts::enter(Wait cause, Time begin, const CallTimes* call, Time now) {
  if (cause == Wait::kInput) activity_.note_move();
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  if (state.device_work > 0) return;
  state.counted = std::max(state.counted, begin);
  const bool for_a_call = call != nullptr || state.last_call_ended > begin;
  if (cause != Wait::kExchange || !for_a_call) return state.count(cause, now);
  const Stages stages =
      call != nullptr ? Stages{call->begun_, call->sent_, call->answered_} : state.last_call;
  // Keys that stay on a device are never sent.
  const bool resident = stages.sent == Time::max() && stages.begun != Time::max();
  state.count(resident ? Wait::kCopies : Wait::kExchange, std::min(stages.begun, now));
  state.count(Wait::kCopies, std::min(stages.sent, now));
  state.count(Wait::kExchange, std::min(stages.answered, now));
  state.count(Wait::kCopies, now);
}

wire::Account Accounts::take() {
  const std::lock_guard lock(state_->mutex);
  due_ = false;
  const Time now = Clock::now();
  wire::Account account = std::exchange(state_->account, {});
  account.set_seconds((now - std::exchange(state_->taken, now)).count());
  account.set_clock(now.time_since_epoch().count());
  return account;
}

}  // namespace paceline
