#include "tests/simulation/local_job.h"

#include "tests/simulation/local_worker.h"
#include "tests/simulation/simulated_servers.h"

namespace paceline::test {
namespace {

class LocalSimulation final : public SimulationWithServers {
 public:
  explicit LocalSimulation(const LocalScenario& scenario)
      : SimulationWithServers(scenario.seed,
                              {.workers = scenario.workers,
                               .servers = scenario.servers,
                               .timeout = Seconds(1),
                               .min_workers = scenario.min_workers,
                               .rejoin_timeout = Seconds(3),
                               .backups = scenario.backups},
                              kTicksPerHeartbeat, std::ranges::max(scenario.sizes)),
        s_(scenario) {
    for (const std::uint64_t size : s_.sizes) outcome_.saved.emplace_back(size);
    for (int rank = 0; rank < s_.servers; ++rank) start_server(rank);
    for (int rank = 0; rank < s_.workers; ++rank) add_worker(rank);
  }
  LocalSimulation(const LocalSimulation&) = delete;
  LocalSimulation& operator=(const LocalSimulation&) = delete;

  // A program and its client hold each other.
  ~LocalSimulation() override {
    for (Worker& worker : workers_) worker.program->client.reset();
  }

  LocalOutcome run() {
    for (; tick_ < kMostTicks && !outcome_.ended; ++tick_) {
      if (first_terms_) disturb(tick_ - *first_terms_);
      run_servers();
      for (Worker& worker : workers_) run_worker(worker);
      progress_.all_drained =
          progress_.all_drained ||
          (progress_.closes && std::ranges::all_of(workers_, [](const Worker& worker) {
             return !worker.is_member || worker.program->is_drained();
           }));
      deliver_and_schedule();
      outcome_.ended = job_.ended() && servers_are_done() &&
                       std::ranges::none_of(workers_, std::identity(), &Worker::awake);
    }
    outcome_.ticks = tick_ - first_terms_.value_or(0);
    outcome_.error = job_.error();
    outcome_.failovers = job_.shards().failovers();
    outcome_.lost = job_.workers_lost();
    outcome_.entered = job_.workers_entered();
    outcome_.left_pending = pending_requests();
    for (const Worker& worker : workers_) outcome_.workers.push_back(worker.program->outcome());
    return outcome_;
  }

 private:
  static constexpr int kMostTicks = 20'000;
  static constexpr int kTicksPerHeartbeat = 20;

  struct Worker {
    std::string name;
    std::shared_ptr<LocalWorker> program;
    bool is_member = false;
    bool awake = true;
    bool paused = false;
    std::optional<Links> links;
    std::set<std::string> cut;  // peers that get no more of what it had sent
  };

  Worker& worker_at(const std::string& peer) { return workers_[number_of(peer)]; }

  void add_worker(int rank) {
    const auto number = static_cast<int>(workers_.size());
    const std::string name = "w" + std::to_string(number);
    const auto to_scheduler = [this, name](const auto& message) { tell(name, {message, {}}); };
    workers_.push_back(
        {name, std::make_shared<LocalWorker>(s_, number, progress_, to_scheduler), rank >= 0});
    tell(name, join(wire::WORKER, rank, s_.min_workers > 0 ? wire::ASYNC : wire::SYNC));
  }

  void disturb(int tick) {
    network_.reset_connections(s_.resets, tick);
    for (const ServerEvent& event : s_.server_events) {
      if (event.tick == tick) happen(event);
    }
    for (const LocalScenario::Pause& pause : s_.pauses) {
      if (tick == pause.from || tick == pause.until)
        workers_[pause.worker].paused = tick == pause.from;
    }
    for (const Event& event : s_.events) {
      if (event.tick != tick) continue;
      if (event.kind == Event::Kind::kJoin) {
        add_worker(-1);
      } else if (std::exchange(workers_[event.worker].awake, false) &&
                 event.kind == Event::Kind::kKill) {
        hang_up(workers_[event.worker].name);
      }
    }
  }

  void on_event(const job_event::Any& event) override {
    if (const auto* received = std::get_if<job_event::Received>(&event)) {
      collect(received->packet);
    } else if (const auto* lost = std::get_if<job_event::Lost>(&event)) {
      worker_at(lost->worker.peer).is_member = false;
    } else if (const auto* entered = std::get_if<job_event::Entered>(&event)) {
      worker_at(entered->worker->peer).is_member = true;
    } else if (std::holds_alternative<job_event::Regrouped>(event)) {
      if (!first_terms_) first_terms_ = tick_ + 1;
      progress_.closes = progress_.enough_steps;
    }
  }

  void collect(const Packet<wire::ToScheduler>& packet) {
    outcome_.bytes_to_backups += packet.header.shard().bytes_to_backups();
    const wire::Weights& weights = packet.header.weights();
    outcome_.most_updates = std::max(outcome_.most_updates, weights.updates());
    for (int i = 0; i < weights.chunks_size(); ++i) {
      std::ranges::copy(packet.payloads[i].values,
                        &outcome_.saved[weights.key()][weights.chunks(i) * kChunkElements]);
    }
  }

  bool worker_gets_through(const std::string& from, const std::string& to) override {
    Worker& worker = worker_at(from);
    if (!worker.awake && to != "scheduler" && chance(3)) worker.cut.insert(to);
    return !worker.cut.contains(to);
  }

  void on_worker_order(const Order& order) override {
    Worker& worker = worker_at(order.peer);
    if (!worker.awake) return;
    if (order.message.has_shard_map()) return follow(*worker.links, order.message.shard_map());
    worker.awake = !order.message.has_stop();
    worker.program->on_order(order.message);
    if (order.message.has_welcome())
      worker.links.emplace(Links{worker.name, order.message, worker.program->client.get()});
  }

  void on_reply(const std::string& name, int server, Packet<wire::ToWorker> reply) override {
    Worker& worker = worker_at(name);
    const int shard = shard_of(*worker.links, server, reply.header);
    if (worker.awake && shard >= 0) worker.program->client->receive(shard, reply);
  }

  void run_worker(Worker& worker) {
    if (!worker.awake) return;
    if (tick_ % kTicksPerHeartbeat == 0) beat(worker.name);
    if (!worker.paused) worker.program->work(tick_);
    if (worker.links) send_requests(*worker.links);
  }

  const LocalScenario& s_;
  LocalWorker::Progress progress_;
  std::deque<Worker> workers_;
  std::optional<int> first_terms_;
  LocalOutcome outcome_;
};

}  // namespace

LocalOutcome simulate(const LocalScenario& scenario) { return LocalSimulation(scenario).run(); }

}  // namespace paceline::test
