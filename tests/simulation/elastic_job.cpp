#include "tests/simulation/elastic_job.h"

#include <csignal>

#include "scheduler/record/metrics.h"
#include "tests/simulation/elastic_worker.h"
#include "tests/simulation/simulated_servers.h"

namespace paceline::test {
namespace {

JobConfig config_of(const ElasticScenario& scenario) {
  JobConfig config{.workers = scenario.workers,
                   .servers = scenario.servers,
                   .timeout = Seconds(1),
                   .min_workers = scenario.min_workers,
                   .rejoin_timeout = Seconds(3),
                   .backups = scenario.backups};
  // So that a stop waits for a regroup.
  config.checkpoints.set_enabled(true);
  config.checkpoints.set_stop_seconds(25);
  return config;
}

class ElasticSimulation final : public SimulationWithServers {
 public:
  explicit ElasticSimulation(const ElasticScenario& scenario)
      : SimulationWithServers(scenario.seed, config_of(scenario), kTicksPerHeartbeat,
                              scenario.samples),
        s_(scenario),
        metrics_(s_.workers, s_.mode) {
    outcome_.uses.assign(kKeys, std::vector<int>(s_.samples));
    outcome_.saved.assign(kKeys, std::vector<float>(s_.samples));
    for (int rank = 0; rank < s_.servers; ++rank) start_server(rank);
    for (int rank = 0; rank < s_.workers; ++rank) add_worker(rank);
  }

  ElasticOutcome run() {
    for (; tick_ < kMostTicks && !outcome_.ended; ++tick_) {
      for (const Event& event : s_.events) {
        if (first_terms_ && event.tick == tick_ - *first_terms_) happen(event);
      }
      for (const ServerEvent& event : s_.server_events) {
        if (first_terms_ && event.tick == tick_ - *first_terms_) happen(event);
      }
      if (first_terms_) network_.reset_connections(s_.resets, tick_ - *first_terms_);
      run_servers();
      for (int index = 0; index < std::ssize(workers_); ++index) run_worker(index);
      deliver_and_schedule();
      outcome_.ended = job_.ended() && servers_are_done() &&
                       std::ranges::count(workers_, Worker::State::kAwake, &Worker::state) == 0;
    }
    conclude();
    return outcome_;
  }

  void on_event(const job_event::Any& event) override {
    if (const auto* received = std::get_if<job_event::Received>(&event)) {
      on_message(*received->from, received->packet);
    } else if (const auto* lost = std::get_if<job_event::Lost>(&event)) {
      metrics_.lose(lost->worker.rank);
      worker_at(lost->worker.peer).given_up = true;
    } else if (const auto* entered = std::get_if<job_event::Entered>(&event)) {
      metrics_.enter(entered->worker->rank);
    } else if (std::holds_alternative<job_event::Regrouped>(event)) {
      on_regroup();
    } else if (std::holds_alternative<job_event::Started>(event) && s_.ticks_from_start) {
      first_terms_ = tick_ + 1;
    }
  }

  void on_message(const Member& member, const Packet<wire::ToScheduler>& packet) {
    const wire::ToScheduler& message = packet.header;
    if (message.has_step()) {
      metrics_.add(member.rank, message.step());
      worker_at(member.peer).reported.insert(message.step().step());
    }
    if (message.has_validation()) metrics_.add(message.validation());
    outcome_.most_staleness = std::max(outcome_.most_staleness, message.shard().most_staleness());
    if (!message.has_weights()) return;
    std::ranges::copy(packet.payloads[0].values, outcome_.saved[message.weights().key()].begin());
    std::ranges::transform(packet.payloads[0].values,
                           outcome_.uses[message.weights().key()].begin(),
                           [](float value) { return static_cast<int>(-value); });
  }

  void on_regroup() {
    metrics_.regrouped();
    if (!first_terms_) first_terms_ = tick_ + 1;
    for (Worker& worker : workers_) {
      if (worker.state != Worker::State::kFrozen || !worker.given_up) continue;
      worker.program->push_rubbish();
      worker.state = Worker::State::kAwake;
      worker.woken = true;
      ++outcome_.woken;
    }
  }

 private:
  static constexpr int kMostTicks = 20'000;
  static constexpr int kTicksPerHeartbeat = 20;

  using SimulationWithServers::happen;

  struct Worker {
    enum class State : std::uint8_t { kAwake, kFrozen, kKilled, kStopped };

    std::string name;
    std::unique_ptr<ElasticWorker> program;
    std::optional<Links> links;
    State state = State::kAwake;
    bool given_up = false;
    bool woken = false;
    std::deque<std::function<void()>> unread;  // while it is frozen
    std::set<std::string> cut;                 // peers that get no more of what it had sent
    std::set<std::uint64_t> reported;          // steps that the scheduler has heard of
  };

  Worker& worker_at(const std::string& peer) { return workers_[number_of(peer)]; }

  // A killed process may not have got all that it sent onto the wire.
  bool worker_gets_through(const std::string& from, const std::string& to) override {
    if (worker_at(from).state != Worker::State::kKilled) return true;
    if (chance(3)) worker_at(from).cut.insert(to);
    return !worker_at(from).cut.contains(to);
  }

  void add_worker(int rank) {
    const std::string name = "w" + std::to_string(workers_.size());
    workers_.push_back({name, std::make_unique<ElasticWorker>(s_, network_.random(), positions_,
                                                              [this, name](const auto& message) {
                                                                tell(name, {message, {}});
                                                              })});
    tell(name, join(wire::WORKER, rank, s_.mode));
  }

  void happen(const Event& event) {
    if (event.kind == Event::Kind::kJoin) return add_worker(-1);
    if (event.kind == Event::Kind::kStop) {
      job_.request_stop(SIGINT);
      return collect_effects();
    }
    if (event.worker >= std::ssize(workers_)) return;
    Worker& worker = workers_[event.worker];
    if (worker.state != Worker::State::kAwake || worker.woken) return;
    if (event.kind == Event::Kind::kSigterm) {
      Packet<wire::ToScheduler> request;
      request.header.mutable_stop_request()->set_signal(SIGTERM);
      return tell(worker.name, request);
    }
    worker.state = Worker::State::kFrozen;
    if (event.kind == Event::Kind::kFreeze) return;
    worker.state = Worker::State::kKilled;
    hang_up(worker.name);
  }

  static void deliver(Worker& worker, std::function<void()> read) {
    worker.unread.push_back(std::move(read));
  }

  void on_worker_order(const Order& order) override {
    Worker& worker = worker_at(order.peer);
    deliver(worker, [this, &worker, order] { read_order(worker, order.message); });
  }

  void on_reply(const std::string& name, int server, Packet<wire::ToWorker> reply) override {
    Worker& worker = worker_at(name);
    deliver(worker, [this, &worker, server, reply = std::move(reply)] {
      const int shard = shard_of(*worker.links, server, reply.header);
      if (shard >= 0) worker.program->receive(shard, reply);
    });
  }

  void read_order(Worker& worker, const wire::ToMember& order) {
    ElasticWorker& program = *worker.program;
    if (order.has_shard_map()) return follow(*worker.links, order.shard_map());
    if (order.has_stop()) worker.state = Worker::State::kStopped;
    if (order.stop().given_up() && worker.woken) ++outcome_.told;
    program.on_order(order);
    if (!order.has_welcome()) return;
    worker.links.emplace(
        Links{worker.name, order, program.client.get(), &program.collectives.client});
    if (!worker.woken) offer_memory(*worker.links, program.memory);
  }

  void run_worker(int index) {
    Worker& worker = workers_[index];
    if (worker.state != Worker::State::kAwake) return;
    ElasticWorker& program = *worker.program;
    if (tick_ % kTicksPerHeartbeat == 0) beat(worker.name);
    // One that wakes sends before it reads that it was given up.
    if (worker.links) send_requests(*worker.links);
    for (const auto& read : std::exchange(worker.unread, {})) {
      if (worker.state == Worker::State::kAwake) read();
    }
    if (worker.state == Worker::State::kAwake && chance(index == 0 ? s_.slowness : 1)) {
      program.work();
    }
  }

  void conclude() {
    outcome_.ticks = tick_ - first_terms_.value_or(0);
    outcome_.error = job_.error();
    outcome_.samples = metrics_.samples();
    outcome_.validated = metrics_.last_validation().samples;
    outcome_.lost = job_.workers_lost();
    outcome_.entered = job_.workers_entered();
    outcome_.notices = notices_;
    outcome_.strays = tally_.strays;
    outcome_.failovers = job_.shards().failovers();
    for (const Worker& worker : workers_) {
      const ElasticWorker& program = *worker.program;
      outcome_.short_sums += program.short_sums;
      if (!worker.given_up) {
        outcome_.broken_steps += program.broken_steps;
        for (const auto& [step, norm] : program.norms) outcome_.norms[step].insert(norm);
      }
      if (program.left && !worker.woken) {
        outcome_.last_weights.push_back(program.memory);
        outcome_.last_steps.push_back(program.terms.step());
      }
      for (auto [occasion, part] : program.collectives.started) {
        part.lost = worker.given_up;
        outcome_.collectives[occasion].parts.push_back(part);
      }
      for (const auto& [occasion, result] : program.collectives.results) {
        outcome_.collectives[occasion].results.push_back(result);
      }
      for (const auto& [step, samples] : program.pushed) {
        if (!worker.given_up || worker.reported.contains(step)) continue;
        outcome_.unfinished.insert(samples.begin(), samples.end());
      }
    }
  }

  const ElasticScenario& s_;
  Metrics metrics_;
  std::vector<ElasticWorker::Position> positions_;
  std::deque<Worker> workers_;
  std::optional<int> first_terms_;
  ElasticOutcome outcome_;
};

}  // namespace

ElasticOutcome simulate(const ElasticScenario& scenario) {
  return ElasticSimulation(scenario).run();
}

}  // namespace paceline::test
