#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "tests/simulation/elastic_job.h"
#include "tests/simulation/simulated_servers.h"
#include "tests/support/messages.h"

namespace paceline::test {

// A simulated job whose workers each run a Program, which has a `client` from its welcome on,
// `on_order` and `work`. The Scenario has the job's size and its faults, whose ticks count from
// when the first worker has its first terms. A tick is 10 ms, and the timeout 1 s.
template <typename Scenario, typename Program>
class SimulationWithPrograms : public SimulationWithServers {
 public:
  SimulationWithPrograms(const SimulationWithPrograms&) = delete;
  SimulationWithPrograms& operator=(const SimulationWithPrograms&) = delete;

  // A program and its client may hold each other.
  ~SimulationWithPrograms() override {
    for (Worker& worker : workers_) worker.program->client.reset();
  }

 protected:
  using Tell = std::function<void(const wire::ToScheduler&)>;

  struct Worker {
    std::string name;
    std::shared_ptr<Program> program;
    bool is_member = false;
    bool awake = true;
    bool paused = false;
    std::optional<Links> links;
    std::set<std::string> cut;  // peers that get no more of what it had sent
  };

  SimulationWithPrograms(const Scenario& scenario, wire::Mode mode, std::uint64_t slice)
      : SimulationWithServers(scenario.seed,
                              {.workers = scenario.workers,
                               .servers = scenario.servers,
                               .timeout = Seconds(1),
                               .min_workers = scenario.min_workers,
                               .rejoin_timeout = Seconds(3),
                               .backups = scenario.backups},
                              kTicksPerHeartbeat, slice),
        s_(scenario),
        mode_(mode) {}

  virtual std::shared_ptr<Program> make_program(int number, Tell tell) = 0;
  virtual void before_workers(int /*tick*/) {}
  virtual void after_workers() {}
  virtual void on_job_event(const job_event::Any& /*event*/) {}

  // Sets the fields that all outcomes have.
  template <typename Outcome>
  void run_job(Outcome& outcome) {
    for (int rank = 0; rank < s_.servers; ++rank) start_server(rank);
    for (int rank = 0; rank < s_.workers; ++rank) add_worker(rank);
    for (; tick_ < kMostTicks && !outcome.ended; ++tick_) {
      if (first_terms_) disturb(tick_ - *first_terms_);
      run_servers();
      for (Worker& worker : workers_) run_worker(worker);
      after_workers();
      deliver_and_schedule();
      outcome.ended = job_.ended() && servers_are_done() &&
                      std::ranges::none_of(workers_, std::identity(), &Worker::awake);
    }
    outcome.ticks = tick_ - first_terms_.value_or(0);
    outcome.error = job_.error();
    outcome.failovers = job_.shards().failovers();
    outcome.lost = job_.workers_lost();
    outcome.entered = job_.workers_entered();
    outcome.left_pending = pending_requests();
    for (const Worker& worker : workers_) outcome.workers.push_back(worker.program->outcome());
  }

  const Scenario& s_;
  std::deque<Worker> workers_;

 private:
  static constexpr int kMostTicks = 20'000;
  static constexpr int kTicksPerHeartbeat = 20;

  Worker& worker_at(const std::string& peer) { return workers_[number_of(peer)]; }

  void add_worker(int rank) {
    const auto number = static_cast<int>(workers_.size());
    const std::string name = "w" + std::to_string(number);
    const auto to_scheduler = [this, name](const auto& message) { tell(name, {message, {}}); };
    workers_.push_back({name, make_program(number, to_scheduler), rank >= 0});
    tell(name, join(wire::WORKER, rank, mode_));
  }

  void disturb(int tick) {
    network_.reset_connections(s_.resets, tick);
    for (const ServerEvent& event : s_.server_events) {
      if (event.tick == tick) happen(event);
    }
    before_workers(tick);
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

  void on_event(const job_event::Any& event) final {
    if (const auto* lost = std::get_if<job_event::Lost>(&event)) {
      worker_at(lost->worker.peer).is_member = false;
    } else if (const auto* entered = std::get_if<job_event::Entered>(&event)) {
      worker_at(entered->worker->peer).is_member = true;
    } else if (std::holds_alternative<job_event::Regrouped>(event) && !first_terms_) {
      first_terms_ = tick_ + 1;
    }
    on_job_event(event);
  }

  bool worker_gets_through(const std::string& from, const std::string& to) final {
    Worker& worker = worker_at(from);
    if (!worker.awake && to != "scheduler" && chance(3)) worker.cut.insert(to);
    return !worker.cut.contains(to);
  }

  void on_worker_order(const Order& order) final {
    Worker& worker = worker_at(order.peer);
    if (!worker.awake) return;
    if (order.message.has_shard_map()) return follow(*worker.links, order.message.shard_map());
    worker.awake = !order.message.has_stop();
    worker.program->on_order(order.message);
    if (order.message.has_welcome())
      worker.links.emplace(Links{worker.name, order.message, worker.program->client.get()});
  }

  void on_reply(const std::string& name, int server, Packet<wire::ToWorker> reply) final {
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

  wire::Mode mode_;
  std::optional<int> first_terms_;
};

}  // namespace paceline::test
