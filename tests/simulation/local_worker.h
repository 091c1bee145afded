#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "tests/simulation/local_job.h"
#include "tests/support/messages.h"
#include "worker/kvstore/control/step_gate.h"
#include "worker/kvstore/exchange/client.h"
#include "worker/kvstore/local/schedule.h"
#include "worker/kvstore/local/shared_weights.h"

namespace paceline::test {

// What LocalSteps and a loop around it do, one small thing at a time, with the real cores.
class LocalWorker final : public OuterListener, public std::enable_shared_from_this<LocalWorker> {
 public:
  // What real workers learn from their leases and all-reduces.
  struct Progress {
    bool enough_steps = false;
    bool closes = false;  // as of the last regroup
    bool all_drained = false;
  };
  using Tell = std::function<void(const wire::ToScheduler&)>;

  LocalWorker(const LocalScenario& scenario, int number, Progress& progress, Tell tell)
      : s_(&scenario),
        number_(number),
        progress_(&progress),
        tell_(std::move(tell)),
        own_(scenario.sizes, number),
        fragments_(toy_tensors(scenario.sizes), options_.fragments.value()) {
    for (const std::vector<float>& tensor : own_.values)
      memory_.insert(memory_.end(), tensor.begin(), tensor.end());
    SharedWeights::Keys keys{0, std::vector<std::string>(s_->sizes.size())};
    shared_.emplace(fragments_, keys, memory_, options_, has_quorum());
  }

  void on_order(const wire::ToMember& order) {
    if (const auto answer = gate_.on_order(order)) tell_(*answer);
    if (order.has_release() || order.has_terms()) asking_ = false;
    if (order.has_terms()) closes_ = progress_->closes;
    if (!order.has_welcome()) return;
    welcome_ = order.welcome();
    client = std::make_unique<Client>(order);
    schedule_.emplace(fragments_, options_, has_quorum(), welcome_.joining());
    wire::ToScheduler message;
    *message.mutable_barrier()->mutable_declaration() = declaration(s_->sizes, s_->servers);
    ask(message, &LocalWorker::initialise);
  }

  void work(int tick) {
    tick_ = tick;
    if (next_ != nullptr && !asking_) (this->*next_)();
  }

  // It has ended its rounds, and meets the others before the last one.
  bool is_drained() const { return next_ == &LocalWorker::close; }

  LocalOutcome::Worker outcome() const {
    LocalOutcome::Worker outcome = tally_;
    outcome.own = own_.values;
    return outcome;
  }

  void on_sent(std::uint64_t batch) override { schedule_->on_sent(batch, now()); }
  void on_call(std::uint64_t turn) override { schedule_->on_call(turn); }

  void on_answers(std::vector<OuterAnswer> answers) override {
    for (const OuterAnswer& answer : answers) {
      const std::uint32_t chunk = shared_->chunk_of(answer);
      const auto [trip, leg] = schedule_->find(chunk);
      shared_->take(answer, trip->kind, *leg);
      schedule_->on_answered(chunk);
      const std::uint64_t before = std::exchange(versions_[chunk], answer.header.version());
      if (trip->kind != Trip::Kind::kTurn) continue;
      ++tally_.legs;
      tally_.whole_legs += answer.header.whole() && answer.header.key() == 0 ? 1 : 0;
      tally_.late_legs += answer.header.version() > before + 1 ? 1 : 0;
      for (const Payload& frame : answer.payloads) tally_.words_received += frame.values.size();
    }
  }

  std::unique_ptr<Client> client;

 private:
  using Stage = void (LocalWorker::*)();
  using Waiting = TurnSchedule::Waiting;

  bool has_quorum() const { return s_->min_workers > 0; }
  Time now() const { return Time(Seconds(tick_ * 0.01)); }

  void ask(const wire::ToScheduler& message, Stage then) {
    tell_(message);
    asking_ = true;
    next_ = then;
  }

  void send(const TurnSchedule::TripPtr& trip) {
    if (!trip) return;
    if (trip->kind != Trip::Kind::kFetch) own_.read(schedule_->pieces_of(*trip));
    OuterBatch batch{shared_from_this(), 0, trip->number, shared_->code(*trip)};
    for (const auto& request : batch.requests) {
      for (const Payload& frame : request.payloads)
        tally_.words_sent += trip->kind == Trip::Kind::kTurn ? frame.values.size() : 0;
    }
    schedule_->on_coded(*trip);
    client->start(std::move(batch));
  }

  void urge(Waiting waiting) {
    for (const TurnSchedule::Urge& due : schedule_->take_urges(now(), waiting))
      client->start({shared_from_this(), 0, due.trip, {shared_->urge(due.chunks, due.insists)}});
  }

  void take_turns() {
    while (const auto trip = schedule_->next_turn()) send(trip);
  }

  void adopt_shared() {
    schedule_->take_merges(true);
    for (std::size_t i = 0; i < own_.values.size(); ++i)
      std::ranges::copy(shared_->tensor(i), own_.values[i].begin());
  }

  void initialise() {
    client->declare(declaration(s_->sizes, s_->servers), welcome_.joining());
    for (std::uint32_t key = 0; key < s_->sizes.size(); ++key) {
      if (welcome_.rank() != 0 || welcome_.joining()) break;
      client->start(Transfer{{.kind = wire::Request::INIT, .key = key},
                             {.source = {shared_->tensor(key).data()}}});
    }
    next_ = &LocalWorker::end_init;
  }

  void end_init() {
    if (!client->idle()) return;
    wire::ToScheduler message;
    message.mutable_barrier()->set_initialised(true);
    ask(message, &LocalWorker::fetch);
  }

  void fetch() {
    send(schedule_->begin_fetch());
    next_ = &LocalWorker::end_fetch;
  }

  void end_fetch() {
    if (!schedule_->all_answered()) return;
    adopt_shared();
    closed_ ? leave() : regroup();
  }

  void regroup() {
    wire::ToScheduler message;
    message.mutable_arrival()->set_step(tally_.steps);
    ask(message, &LocalWorker::adopt_terms);
  }

  void adopt_terms() {
    if (closed_) return leave();
    // It has entered after the last round.
    closed_ = progress_->all_drained;
    if (closed_) return fetch();
    next_ = closes_ ? &LocalWorker::drain : &LocalWorker::step;
    if (!closes_) return;
    own_.merge(schedule_->take_merges(true));
    take_turns();
  }

  void step() {
    const int ticks = number_ < std::ssize(s_->ticks_per_step) ? s_->ticks_per_step[number_] : 2;
    if (++busy_for_ < ticks) return;
    busy_for_ = 0;
    own_.step(number_);
    ++tally_.steps;
    schedule_->step(number_ + 1, now());
    next_ = &LocalWorker::end_step;
    end_step();
  }

  void end_step() {
    for (int pass = 0; pass < 2; ++pass) {
      if (schedule_->awaits_reply()) {
        ++tally_.ticks_waited;
        return urge(Waiting::kForLateReply);
      }
      own_.merge(schedule_->take_merges(false));
      take_turns();
    }
    urge(Waiting::kNo);
    tally_.least_statistic = std::min(tally_.least_statistic, std::ranges::min(own_.values[1]));
    next_ = &LocalWorker::step;
    if (!has_quorum()) {
      if (tally_.steps == s_->steps) next_ = &LocalWorker::drain;
      return;
    }
    progress_->enough_steps = progress_->enough_steps || tally_.steps == s_->steps;
    if (progress_->enough_steps || gate_.try_begin(0) != StepGate::Decision::kBegin) regroup();
  }

  void drain() {
    if (!schedule_->all_answered()) return urge(Waiting::kForAll);
    own_.merge(schedule_->take_merges(true));
    next_ = &LocalWorker::close;
  }

  void close() {
    if (has_quorum() && !progress_->all_drained) return;
    for (std::size_t i = 0; i < fragments_.count(); ++i) send(schedule_->begin_closing(i));
    next_ = &LocalWorker::end_close;
  }

  void end_close() {
    if (!schedule_->all_answered()) return;
    adopt_shared();
    closed_ = true;
    regroup();
  }

  void leave() {
    wire::ToScheduler message;
    message.mutable_leave()->set_save_model(true);
    tell_(message);
    tally_.left = true;
    next_ = nullptr;
  }

  const LocalScenario* s_;
  int number_;
  Progress* progress_;
  Tell tell_;
  LocalOptions options_ = completed(s_->options);
  ToyWeights own_;
  Fragments fragments_;
  std::vector<float> memory_;
  std::optional<SharedWeights> shared_;
  std::optional<TurnSchedule> schedule_;
  std::vector<std::uint64_t> versions_ = std::vector<std::uint64_t>(fragments_.chunks().size());
  wire::Welcome welcome_;
  StepGate gate_;
  Stage next_ = nullptr;
  bool asking_ = false;
  bool closes_ = false;
  bool closed_ = false;
  int tick_ = 0;
  int busy_for_ = 0;
  LocalOutcome::Worker tally_;
};

}  // namespace paceline::test
