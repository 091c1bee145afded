#include "worker/kvstore/local/outer_calls.h"

#include <cfenv>
#include <utility>

#include "common/base/error.h"
#include "common/base/random.h"

namespace paceline {
namespace {

SharedWeights::Keys keys_of(std::span<const LocalTensor> tensors, std::uint32_t first) {
  SharedWeights::Keys keys{first};
  for (const LocalTensor& tensor : tensors) keys.names.push_back(tensor.name);
  return keys;
}

}  // namespace

std::vector<KeyInit> key_inits(std::span<const LocalTensor> tensors,
                               std::span<const float> values) {
  std::vector<KeyInit> keys;
  for (const LocalTensor& tensor : tensors) {
    const std::span<const float> own = values.first(element_count(tensor.layout.shape));
    values = values.subspan(own.size());
    const UpdateRule rule = tensor.averaged ? UpdateRule::kRunningAverage : UpdateRule::kOuterStep;
    keys.push_back({.key = tensor.name,
                    .value = own,
                    .layout = tensor.layout,
                    .optimizer = Optimizer{.rule = rule},
                    .counter_name = tensor.counter_name,
                    .saved = tensor.saved});
  }
  return keys;
}

OuterCalls::OuterCalls(JobConnection& job, std::shared_ptr<TaskThread> thread,
                       std::span<const LocalTensor> tensors, std::uint32_t first_key,
                       std::span<float> values, const LocalOptions& options)
    : job_(&job),
      thread_(std::move(thread)),
      has_quorum_(job.type().async || job.welcome().min_workers() > 0),
      fragments_(tensors, options.fragments.value()),
      shared_(fragments_, keys_of(tensors, first_key), values, options, has_quorum_),
      schedule_(fragments_, options, has_quorum_, job.welcome().joining()) {
  // The thread may have inherited a mode that flushes subnormal numbers, as after PyTorch's
  // set_flush_denormal. Its copy of the shared weights would then differ from the servers'.
  thread_->post(0, [] { std::fesetenv(FE_DFL_ENV); });
}

void OuterCalls::post(std::function<void()> task) {
  thread_->post(0, [this, task = std::move(task)] {
    try {
      task();
    } catch (const std::exception&) {
      job_->on_failure(std::current_exception());
    }
  });
}

void OuterCalls::start(std::uint64_t trip, std::vector<Packet<wire::OuterRequest>> requests) {
  job_->cluster().start_outer({shared_from_this(), first_key(), trip, std::move(requests)});
}

void OuterCalls::send(TurnSchedule::TripPtr trip) {
  post([this, trip = std::move(trip)] {
    auto requests = with_shared([&](SharedWeights& shared) { return shared.code(*trip); });
    with_schedule([&](TurnSchedule& schedule) { schedule.on_coded(*trip); });
    job_->accounts()->activity().note_move();
    changed_.notify_all();
    start(trip->number, std::move(requests));
  });
}

void OuterCalls::urge(TurnSchedule::Waiting waiting) {
  const std::lock_guard lock(mutex_);
  for (TurnSchedule::Urge& due : schedule_.take_urges(Clock::now(), waiting)) {
    post(
        [this, due = std::move(due)] { start(due.trip, {shared_.urge(due.chunks, due.insists)}); });
  }
}

void OuterCalls::on_sent(std::uint64_t batch) {
  with_schedule([&](TurnSchedule& schedule) { schedule.on_sent(batch, Clock::now()); });
}

void OuterCalls::on_call(std::uint64_t turn) {
  with_schedule([&](TurnSchedule& schedule) { schedule.on_call(turn); });
}

void OuterCalls::on_answers(std::vector<OuterAnswer> answers) {
  post([this, answers = std::move(answers)] {
    for (const OuterAnswer& answer : answers) take(answer);
  });
}

void OuterCalls::take(const OuterAnswer& answer) {
  const std::uint32_t chunk = shared_.chunk_of(answer);
  const auto away = with_schedule([&](TurnSchedule& schedule) { return schedule.find(chunk); });
  with_shared([&](SharedWeights& shared) { shared.take(answer, away.first->kind, *away.second); });
  const std::lock_guard lock(mutex_);
  if (const Trip* ended = schedule_.on_answered(chunk)) {
    if (!has_quorum_ && ended->kind != Trip::Kind::kFetch)
      answered_rounds_ += derive_seed(first_key(), ended->number);
    changed_.notify_all();
  }
  job_->accounts()->activity().note_move();
}

void OuterCalls::await(const std::function<bool(const TurnSchedule&)>& ready,
                       TurnSchedule::Waiting waiting, const std::function<void()>& meanwhile) {
  constexpr Seconds kStride{0.05};
  if (with_schedule(ready)) return;
  const auto accounted = job_->accounts()->wait(Wait::kExchange);
  ++waiters_;
  const std::shared_ptr<std::atomic<int>> counted(&waiters_, [](auto* count) { --*count; });
  const auto has_come = [&] {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kStride, [&] { return ready(schedule_); });
  };
  urge(waiting);
  for (Activity::Waiter waiter(job_->accounts()->activity()); !waiter.attempt(has_come);) {
    job_->guarded([&] { urge(waiting); });
    meanwhile();
  }
}

// Under a quorum no round depends on any one worker, and an open one matters only to a waiter.
std::uint64_t OuterCalls::describe(wire::Activity& report) const {
  const std::lock_guard lock(mutex_);
  if (has_quorum_ && waiters_ == 0) return 0;
  for (const TurnSchedule::TripPtr& trip : schedule_.trips()) {
    if (trip->unanswered == 0) continue;
    const std::uint32_t tensor = fragments_.chunks()[trip->legs.front().chunk].tensor;
    const std::string& name = shared_.keys().names[tensor];
    const bool of_all = !has_quorum_ && trip->kind != Trip::Kind::kFetch;
    wire::Activity::Call& call = *report.add_calls();
    call.set_kind(of_all ? wire::Activity::Call::PUSH : wire::Activity::Call::SERVERS);
    call.set_name(of_all ? name : fmt::format("key '{}'", name));
  }
  return answered_rounds_;
}

OuterCalls& OuterCallsList::add(JobConnection& job, std::span<const LocalTensor> tensors,
                                std::uint32_t first_key, std::span<float> values,
                                const LocalOptions& options) {
  const std::lock_guard lock(mutex_);
  return *all_.emplace_back(
      std::make_shared<OuterCalls>(job, thread_, tensors, first_key, values, options));
}

std::vector<std::shared_ptr<OuterCalls>> OuterCallsList::all() const {
  const std::lock_guard lock(mutex_);
  return all_;
}

void OuterCallsList::await_rounds(bool must_end) const {
  for (const auto& calls : all()) {
    if (must_end || !calls->has_quorum()) calls->await_rounds();
  }
}

std::uint64_t OuterCallsList::describe(wire::Activity& report) const {
  std::uint64_t digest = 0;
  for (const auto& calls : all()) digest += calls->describe(report);
  return digest;
}

}  // namespace paceline
