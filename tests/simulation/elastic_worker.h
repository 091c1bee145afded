#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <numeric>

#include "common/base/random.h"
#include "tests/simulation/collective_script.h"
#include "tests/simulation/elastic_job.h"
#include "tests/support/messages.h"
#include "tests/support/whole_steps.h"
#include "worker/kvstore/control/step_gate.h"
#include "worker/kvstore/exchange/client.h"

namespace paceline::test {

// A training loop around the real Client and StepGate, which does one small thing at a time.
class ElasticWorker {
 public:
  // Where the loop is, as a joiner must learn it.
  struct Position {
    std::deque<int> remaining;
    std::map<std::uint64_t, std::vector<int>> batches;  // by step, since the last terms
    bool validated = false;
    int regroups = 0;
  };
  using Tell = std::function<void(const wire::ToScheduler&)>;

  // A program's state is an index into `positions`.
  ElasticWorker(const ElasticScenario& scenario, Random& random, std::vector<Position>& positions,
                Tell tell)
      : memory(std::size_t{kKeys} * scenario.samples),
        collectives(scenario.servers, scenario.backups),
        s_(&scenario),
        random_(&random),
        positions_(&positions),
        tell_(std::move(tell)) {
    position_.remaining.resize(s_->samples);
    std::iota(position_.remaining.begin(), position_.remaining.end(), 0);
  }

  void on_order(const wire::ToMember& order) {
    if (const auto answer = gate_.on_order(order)) tell_(*answer);
    if (order.has_welcome()) {
      welcome = order;
      client = std::make_unique<Client>(order);
      wire::ToScheduler message;
      *message.mutable_barrier()->mutable_declaration() = keys();
      ask(message, &ElasticWorker::initialise);
    } else if (order.has_release() || order.has_terms() || order.has_lease() ||
               order.has_permit()) {
      answer_ = order;
      asking_ = false;
    }
  }

  void work() {
    if (next_ != nullptr && !asking_) (this->*next_)();
  }

  void receive(int server, const Packet<wire::ToWorker>& reply) {
    for (const SliceId slice : client->receive(server, reply)) {
      if (steps_.on_finished(slice)) busy_.erase(slice.key);
    }
    if (reply.header.has_collective()) collectives.receive(server, reply);
  }

  // As if it had computed on, all the while.
  void push_rubbish() {
    if (terms.members() == 0) return;  // it has not begun
    std::ranges::fill(memory, 1e6F);
    for (std::uint32_t key = 0; key < kKeys; ++key) {
      if (!busy_.contains(key)) start(wire::Request::PUSH_PULL, key);
    }
    next_ = nullptr;
  }

  wire::ToMember welcome;
  std::unique_ptr<Client> client;
  std::vector<float> memory;
  CollectiveScript collectives;
  wire::Terms terms;
  std::map<std::uint64_t, std::vector<int>> pushed;  // samples, by step
  bool left = false;
  int short_sums = 0;
  std::map<std::uint64_t, double> norms;  // by whole step
  int broken_steps = 0;

 private:
  using Stage = void (ElasticWorker::*)();

  bool async() const { return s_->mode == wire::ASYNC; }
  std::uint64_t batches() const { return (s_->samples + s_->batch - 1) / s_->batch; }
  wire::Declaration keys() const {
    return declaration(std::vector<std::uint64_t>(kKeys, s_->samples), s_->servers);
  }

  static std::vector<int> slice(const std::vector<int>& batch, std::size_t parts,
                                std::size_t part) {
    std::vector<int> samples;
    for (std::size_t i = part; i < batch.size(); i += parts) samples.push_back(batch[i]);
    return samples;
  }

  void ask(const wire::ToScheduler& message, Stage then) {
    tell_(message);
    asking_ = true;
    next_ = then;
  }

  void start(wire::Request::Kind kind, std::uint32_t key, bool in_whole_step = false) {
    const std::size_t offset = std::size_t{key} * s_->samples;
    KeyRequest request{.kind = kind, .key = key, .optimizer = {.learning_rate = 1}};
    request.priority = static_cast<int>(random_->below(3));
    const SharedAddress address{0, offset * sizeof(float)};
    busy_.insert(key);
    const Buffers buffers{.source = {&memory[offset], address},
                          .target = {&memory[offset], address}};
    if (!in_whole_step) return client->start({request, buffers});
    request.optimizer.skips_overflow = true;
    steps_.push(request, buffers, s_->samples);
  }

  // Each sample in a sum has moved one weight by the step's factor, and the norm counts just those.
  void check_whole_step(std::uint64_t step) {
    const StepFate& fate = steps_.fates.back();
    norms[step] = fate.skipped ? HUGE_VAL : fate.norm;
    if (async()) return;
    long moved = 0;
    for (std::size_t i = 0; i < memory.size(); ++i) {
      if (memory[i] == before_[i]) continue;
      ++moved;
      if (memory[i] != before_[i] - fate.factor) ++broken_steps;
    }
    if (moved != (fate.skipped ? 0 : std::lround(fate.norm * fate.norm))) ++broken_steps;
  }

  void start_all(wire::Request::Kind kind) {
    for (std::uint32_t key = 0; key < kKeys; ++key) start(kind, key);
  }

  void start_collectives(const std::string& occasion) {
    if (!s_->collectives) return;
    collectives.start(occasion, static_cast<int>(welcome.welcome().rank()), terms,
                      occasion == (async() ? "regroup 1" : "step 1"), *random_);
  }

  void initialise() {
    client->declare(keys(), welcome.welcome().joining());
    if (welcome.welcome().rank() == 0 && !welcome.welcome().joining()) {
      start_all(wire::Request::INIT);
    }
    next_ = &ElasticWorker::end_init;
  }

  void end_init() {
    if (!busy_.empty()) return;
    wire::ToScheduler message;
    message.mutable_barrier()->set_initialised(true);
    ask(message, s_->regroups ? &ElasticWorker::regroup : &ElasticWorker::take_fixed_share);
  }

  void note_exchange() {
    if (std::exchange(noted_, true)) return;
    wire::ToScheduler message;
    message.mutable_exchanging();
    tell_(message);
  }

  void take_fixed_share() {
    if (welcome.welcome().joining()) {
      wire::ToScheduler message;
      message.mutable_failure()->set_cause("it must call regroup before it pushes");
      return ask(message, nullptr);
    }
    terms.set_members(s_->workers);
    terms.set_place(welcome.welcome().rank());
    for (std::uint64_t batch = terms.place(); batch < batches(); batch += terms.members())
      leases_.push_back(batch);
    note_exchange();
    start_collectives("start");
    next_ = &ElasticWorker::seek_step;
  }

  void seek_fixed_step() {
    if (!settle()) return;
    const auto used = static_cast<float>(s_->samples - std::ssize(position_.remaining));
    if (!async() && std::reduce(memory.begin(), memory.end()) != -kKeys * used) ++short_sums;
    const bool done = async() ? leases_.empty() : position_.remaining.empty();
    if (async() && !done) step_ = leases_.front();
    next_ = done ? &ElasticWorker::leave : &ElasticWorker::compute;
  }

  // Returns whether all calls are done, and then reports the step that made them.
  bool settle() {
    if (!busy_.empty() || !collectives.idle()) return false;
    if (const auto step = std::exchange(unreported_, std::nullopt)) {
      if (s_->max_norm) check_whole_step(*step);
      wire::ToScheduler message;
      message.mutable_step()->set_step(*step);
      message.mutable_step()->set_samples(pushed[*step].size());
      message.mutable_step()->set_seconds(0.1 * (welcome.welcome().rank() == 0 ? s_->slowness : 1));
      tell_(message);
    }
    return true;
  }

  void regroup() {
    if (!settle()) return;
    wire::ToScheduler message;
    message.mutable_arrival()->set_step(step_);
    message.mutable_arrival()->set_program_state(std::to_string(positions_->size()));
    positions_->push_back(position_);
    ask(message, &ElasticWorker::adopt);
  }

  void adopt() {
    terms = answer_.terms();
    step_ = terms.step();
    leases_.clear();
    noted_ = false;
    if (terms.joined()) position_ = positions_->at(std::stoul(terms.program_state()));
    for (const wire::Terms::Debt& debt : terms.lost()) {
      for (std::uint64_t step = debt.first_step(); !async() && step < step_; ++step) {
        const auto owed = slice(position_.batches.at(step), terms.members_before(), debt.place());
        position_.remaining.insert(position_.remaining.begin(), owed.begin(), owed.end());
      }
    }
    position_.batches.clear();
    position_.validated = position_.validated && !terms.repeat_validation();
    start_all(wire::Request::PULL);
    start_collectives("regroup " + std::to_string(++position_.regroups));
    const bool trained = async() ? step_ == batches() : position_.remaining.empty();
    if (terms.stop() || (trained && position_.validated)) {
      next_ = &ElasticWorker::leave;
    } else {
      next_ = trained ? &ElasticWorker::validate : &ElasticWorker::seek_step;
    }
  }

  void seek_step() {
    if (!s_->regroups) return seek_fixed_step();
    if (!async()) {
      next_ = position_.remaining.empty() ? &ElasticWorker::regroup : &ElasticWorker::begin;
      return;
    }
    wire::ToScheduler message;
    message.mutable_lease_request()->set_limit(batches());
    ask(message, &ElasticWorker::take_lease);
  }

  void take_lease() {
    if (!answer_.lease().none()) leases_.push_back(answer_.lease().number());
    if (!answer_.lease().none() && leases_.size() < 3) return seek_step();
    next_ = leases_.empty() ? &ElasticWorker::regroup : &ElasticWorker::begin;
  }

  void begin() {
    if (async()) step_ = leases_.front();
    const StepGate::Decision decision = gate_.try_begin(step_);
    if (decision == StepGate::Decision::kRegroup) next_ = &ElasticWorker::regroup;
    if (decision != StepGate::Decision::kBegin) return;
    next_ = s_->max_staleness ? &ElasticWorker::seek_permit : &ElasticWorker::compute;
  }

  void seek_permit() {
    if (!settle()) return;
    wire::ToScheduler message;
    message.mutable_permit_request()->set_max_staleness(*s_->max_staleness);
    ask(message, &ElasticWorker::take_permit);
  }

  void take_permit() {
    if (!answer_.permit().granted()) return regroup();
    start_all(wire::Request::PULL);
    next_ = &ElasticWorker::compute;
  }

  void compute() {
    if (!settle()) return;
    std::vector<int> batch;
    if (async()) {
      leases_.pop_front();
      const int first = static_cast<int>(step_) * s_->batch;
      for (int i = first; i < std::min(first + s_->batch, s_->samples); ++i) batch.push_back(i);
    } else {
      for (auto& rest = position_.remaining; std::ssize(batch) < s_->batch && !rest.empty();
           rest.pop_front()) {
        batch.push_back(rest.front());
      }
      position_.batches[step_] = batch;
      batch = slice(batch, terms.members(), terms.place());
      start_collectives("step " + std::to_string(step_));
    }
    pushed[step_] = batch;
    before_ = memory;
    unpushed_ = kKeys;
    next_ = &ElasticWorker::push;
  }

  void push() {
    note_exchange();
    const std::uint32_t key = --unpushed_;
    const auto values = std::span(memory).subspan(std::size_t{key} * s_->samples, s_->samples);
    std::ranges::fill(values, 0);
    for (const int sample : pushed[step_]) values[sample] += 1;
    if (s_->max_norm && key == 1 && values[kSpoiledSample] > 0) values[kSpoiledSample] = HUGE_VALF;
    start(wire::Request::PUSH_PULL, key, s_->max_norm.has_value());
    if (unpushed_ > 0) return;
    if (s_->max_norm) steps_.commit({s_->max_norm});
    unreported_ = step_++;
    next_ = &ElasticWorker::seek_step;
  }

  void validate() {
    if (!settle()) return;
    wire::ToScheduler message;
    message.mutable_validation()->set_samples(
        slice(std::vector<int>(kValidationSamples), terms.members(), terms.place()).size());
    tell_(message);
    position_.validated = true;
    next_ = &ElasticWorker::regroup;
  }

  void leave() {
    if (!settle()) return;
    wire::ToScheduler message;
    message.mutable_leave()->set_save_model(true);
    tell_(message);
    left = true;
    next_ = nullptr;
  }

  const ElasticScenario* s_;
  Random* random_;
  std::vector<Position>* positions_;
  Tell tell_;
  StepGate gate_;
  Stage next_ = nullptr;
  bool asking_ = false;
  bool noted_ = false;  // the scheduler knows of pushes under these terms
  wire::ToMember answer_;
  Position position_;
  std::uint64_t step_ = 0;
  std::optional<std::uint64_t> unreported_;
  std::deque<std::uint64_t> leases_;
  std::uint32_t unpushed_ = 0;
  std::set<std::uint32_t> busy_;
  WholeSteps steps_{[this](const Transfer& transfer) { client->start(transfer); }};
  std::vector<float> before_;  // the weights that the step began with
};

}  // namespace paceline::test
