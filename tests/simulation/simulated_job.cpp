#include "tests/simulation/simulated_job.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <set>

#include "tests/simulation/simulated_servers.h"
#include "tests/support/messages.h"
#include "tests/support/whole_steps.h"

namespace paceline::test {
namespace {

class FixedSimulation final : public SimulationWithServers {
 public:
  explicit FixedSimulation(const Scenario& scenario)
      : SimulationWithServers(scenario.seed,
                              {.workers = scenario.workers,
                               .servers = scenario.servers,
                               .timeout = Seconds(scenario.backups ? 1.5 : 5),
                               .backups = scenario.backups},
                              kTicksPerHeartbeat, kChunkElements * scenario.workers),
        s_(scenario),
        workers_(s_.workers),
        offsets_(s_.sizes.size() + 1) {
    std::partial_sum(s_.sizes.begin(), s_.sizes.end(), offsets_.begin() + 1);
    for (int rank = 0; rank < s_.servers; ++rank) start_server(rank, draw_delay());
    for (int rank = 0; rank < s_.workers; ++rank) {
      workers_[rank].name = "w" + std::to_string(rank);
      workers_[rank].join_tick = draw_delay();
    }
    for (const std::uint64_t size : s_.sizes) outcome_.saved.emplace_back(size);
    outcome_.checkpoint = outcome_.saved;
  }

  Outcome run() {
    for (; tick_ < kMostTicks && !outcome_.ended; ++tick_) {
      if (s_.fault && s_.fault->tick == tick_) strike(*s_.fault);
      for (const ServerEvent& event : s_.server_events) {
        if (event.tick == tick_) happen(event);
      }
      network_.reset_connections(s_.resets, tick_);
      run_servers();
      for (int rank = 0; rank < s_.workers; ++rank) run_worker(rank);
      deliver_and_schedule();
      outcome_.ended =
          job_.ended() && servers_are_done() && std::ranges::none_of(workers_, &Worker::active);
    }
    outcome_.ticks = tick_;
    outcome_.lost_to_resets = network_.lost();
    outcome_.error = job_.error();
    outcome_.left_pending = pending_requests();
    outcome_.most_pending = tally_.most_pending;
    outcome_.fenced = tally_.fenced;
    outcome_.woken = tally_.woken;
    outcome_.failovers = job_.shards().failovers();
    outcome_.backed_up = job_.shards().backed_up();
    for (Worker& worker : workers_) {
      std::vector<double>& norms = outcome_.norms.emplace_back();
      for (const StepFate& fate : worker.steps.fates) {
        norms.push_back(fate.skipped ? HUGE_VAL : fate.norm);
      }
      Weights& weights = outcome_.workers.emplace_back();
      for (std::size_t key = 0; worker.client && key < s_.sizes.size(); ++key) {
        weights.emplace_back(&worker.memory[offsets_[key]],
                             &worker.memory[offsets_[key]] + s_.sizes[key]);
      }
    }
    return outcome_;
  }

  void on_event(const job_event::Any& event) override {
    if (std::holds_alternative<job_event::Started>(event)) outcome_.started_at = tick_;
    if (const auto* agreed = std::get_if<job_event::Agreed>(&event)) {
      if (s_.resumed != nullptr && !agreed->barrier.has_declaration()) hand_out();
    }
    if (const auto* moved = std::get_if<job_event::ShardMoved>(&event)) {
      ++outcome_.moves;
      if (begun_.contains(moved->shard)) spoil(moved->shard);
    }
    const auto* received = std::get_if<job_event::Received>(&event);
    if (received == nullptr) return;
    const Packet<wire::ToScheduler>& packet = received->packet;
    if (packet.header.has_shard()) outcome_.shards.push_back(packet.header.shard());
    const wire::Weights& weights = packet.header.weights();
    for (int i = 0; i < weights.chunks_size(); ++i) {
      std::ranges::copy(packet.payloads[i].values,
                        &outcome_.saved[weights.key()][weights.chunks(i) * kChunkElements]);
    }
    if (packet.header.has_checkpoint()) on_part(received->shard, packet);
  }

 private:
  static constexpr int kMostTicks = 100'000;
  static constexpr int kTicksPerHeartbeat = 50;

  struct Worker {
    enum class Stage : std::uint8_t {
      kJoining,
      kDeclaring,
      kInitialising,
      kWaiting,
      kTraining,
      kLeft
    };
    std::string name;
    int join_tick = 0;
    bool alive = true;
    bool stopped = false;
    Stage stage = Stage::kJoining;
    std::unique_ptr<Client> client;
    std::optional<Links> links;
    std::vector<float> memory;  // all keys, one after another
    std::vector<int> started;   // rounds, by key
    std::vector<bool> busy;
    std::vector<float> residual;
    bool marked = false;  // the checkpoint
    WholeSteps steps{[this](const Transfer& transfer) { client->start(transfer); }};

    bool active() const { return alive && !stopped; }
  };

  int draw_delay() { return static_cast<int>(draw(10)); }
  int first_round() const { return s_.resumed != nullptr ? s_.resumed->round : 0; }

  void strike(const Fault& fault) {
    const bool kills = fault.kind == Fault::Kind::kKill;
    if (!fault.worker) {
      outcome_.fault_struck = happen(
          {kills ? ServerEvent::Kind::kKill : ServerEvent::Kind::kFreeze, tick_, fault.rank});
      return;
    }
    Worker& worker = workers_[fault.rank];
    outcome_.fault_struck = worker.active();
    worker.alive = false;
    if (kills) hang_up(worker.name);
  }

  void hand_out() {
    for (const auto& [shard, states] : s_.resumed->parts) {
      CheckpointOrder order{.role = wire::SERVER, .rank = shard, .payloads = states.payloads};
      *order.part.mutable_states() = states.header;
      job_.send(std::move(order));
      ++unapplied_;
    }
    job_.hold_barrier(true);
  }

  void spoil(int shard) { spoiled_ = spoiled_ || !checkpointed_.contains(shard); }

  void on_part(int shard, const Packet<wire::ToScheduler>& packet) {
    const wire::CheckpointPart& part = packet.header.checkpoint();
    if (part.applied()) return job_.hold_barrier(--unapplied_ > 0);
    if (part.marker_lost()) return spoil(shard);
    begun_.insert(shard);
    const wire::ChunkStates& states = part.states();
    for (int i = 0; i < states.chunks_size(); ++i) {
      std::ranges::copy(packet.payloads[std::size_t{states.arrays()} * i].values,
                        &outcome_.checkpoint[states.key()][states.chunks(i) * kChunkElements]);
    }
    if (part.has_states()) gathered_.parts.push_back({shard, {states, packet.payloads}});
    if (part.last()) checkpointed_.insert(shard);
    if (spoiled_ || std::ssize(checkpointed_) < s_.servers) return;
    gathered_.round = s_.checkpoint_round.value();
    outcome_.saved_state = gathered_;
  }

  void on_reply(const std::string& name, int server, Packet<wire::ToWorker> reply) override {
    Worker& worker = workers_[number_of(name)];
    const int shard = shard_of(*worker.links, server, reply.header);
    if (!worker.active() || shard < 0) return;
    for (const SliceId slice : worker.client->receive(shard, reply)) {
      if (worker.steps.on_finished(slice)) worker.busy[slice.key] = false;
    }
  }

  void on_worker_order(const Order& sent) override {
    const int rank = number_of(sent.peer);
    Worker& worker = workers_[rank];
    const wire::ToMember& order = sent.message;
    if (!worker.active()) return;
    worker.stopped = order.has_stop();
    if (order.has_shard_map()) {
      follow(*worker.links, order.shard_map());
    } else if (order.has_welcome()) {
      worker.client = std::make_unique<Client>(order);
      worker.links.emplace(Links{worker.name, order, worker.client.get()});
      worker.memory.resize(offsets_.back());
      worker.residual.resize(offsets_.back());
      worker.started.assign(s_.sizes.size(), first_round());
      worker.busy.resize(s_.sizes.size());
      Packet<wire::ToScheduler> packet;
      *packet.header.mutable_barrier()->mutable_declaration() = declaration(s_.sizes, s_.servers);
      tell(worker.name, packet);
      worker.stage = Worker::Stage::kDeclaring;
    } else if (order.has_release() && worker.stage == Worker::Stage::kDeclaring) {
      worker.client->declare(declaration(s_.sizes, s_.servers));
      for (std::uint32_t key = 0; rank == 0 && key < s_.sizes.size(); ++key) {
        for (std::size_t i = 0; i < s_.sizes[key]; ++i) {
          worker.memory[offsets_[key] + i] = initial_value(key, i);
        }
        start(worker, {.kind = wire::Request::INIT, .key = key});
      }
      worker.stage = Worker::Stage::kInitialising;
    } else if (order.has_release()) {
      offer_memory(*worker.links, worker.memory);
      worker.stage = Worker::Stage::kTraining;
    }
  }

  void start(Worker& worker, KeyRequest request) {
    float* data = &worker.memory[offsets_[request.key]];
    const SharedAddress address{0, offsets_[request.key] * sizeof(float)};
    request.priority = static_cast<int>(network_.random().below(5));
    worker.busy[request.key] = true;
    const Buffers buffers{.source = {data, address},
                          .target = {data, address},
                          .residual = &worker.residual[offsets_[request.key]]};
    if (s_.max_norm && request.pushes()) {
      worker.steps.push(request, buffers, s_.sizes[request.key]);
    } else {
      worker.client->start({request, buffers});
    }
  }

  bool is_in_step(int round, std::uint32_t key) const {
    return !(is_spoiled(round) && s_.omits_spoiled_steps) && (key == 0 || (key + round) % 4 != 0);
  }

  void push(int rank, int round, std::uint32_t key) {
    Worker& worker = workers_[rank];
    for (std::size_t i = 0; i < s_.sizes[key]; ++i) {
      worker.memory[offsets_[key] + i] = pushed_value(rank, round, key, i);
    }
    if (s_.max_norm && is_spoiled(round) && key == 0 && rank < 2) worker.memory[5] = HUGE_VALF;
    start(worker, {.kind = wire::Request::PUSH_PULL,
                   .key = key,
                   .weight = pushed_weight(rank, round),
                   .mean = s_.mean,
                   .optimizer = s_.optimizer,
                   .coding = s_.coding,
                   .threshold = s_.coding == Coding::kTwoBit ? 2.0F : 0});
  }

  // Keys run on at their own pace, in an order that differs from worker to worker.
  void train(int rank) {
    Worker& worker = workers_[rank];
    const int last = worker.marked ? s_.rounds : s_.checkpoint_round.value_or(s_.rounds);
    for (std::uint32_t key = 0; key < s_.sizes.size(); ++key) {
      if (worker.busy[key] || worker.started[key] == last || !chance(3)) continue;
      const int round = worker.started[key];
      if (s_.max_norm && (worker.steps.awaits_fate() || round > std::ranges::min(worker.started))) {
        continue;
      }
      ++worker.started[key];
      if (!s_.max_norm || is_in_step(round, key)) push(rank, round, key);
      if (s_.max_norm && std::ranges::min(worker.started) > round)
        worker.steps.commit({s_.max_norm});
    }
    if (worker.client->in_flight() > 0 || std::ranges::min(worker.started) < last) return;
    if (s_.checkpoint_round && !std::exchange(worker.marked, true)) {
      return worker.client->mark_snapshot(1);
    }
    if (s_.checkpoint_round && !spoiled_ && !outcome_.saved_state) return;
    Packet<wire::ToScheduler> packet;
    packet.header.mutable_leave()->set_save_model(true);
    tell(worker.name, packet);
    worker.stage = Worker::Stage::kLeft;
  }

  void run_worker(int rank) {
    Worker& worker = workers_[rank];
    const int age = tick_ - worker.join_tick;
    if (!worker.active() || age < 0) return;
    if (age == 0) tell(worker.name, join(wire::WORKER, rank, s_.mode));
    if (age % kTicksPerHeartbeat == kTicksPerHeartbeat - 1) beat(worker.name);
    if (!worker.client) return;
    if (worker.stage == Worker::Stage::kInitialising && worker.client->in_flight() == 0) {
      Packet<wire::ToScheduler> packet;
      packet.header.mutable_barrier();
      tell(worker.name, packet);
      worker.stage = Worker::Stage::kWaiting;
    }
    if (worker.stage == Worker::Stage::kTraining) train(rank);
    send_requests(*worker.links);
  }

  const Scenario& s_;
  std::vector<Worker> workers_;
  std::vector<std::uint64_t> offsets_;
  std::set<int> begun_;  // these two are shards
  std::set<int> checkpointed_;
  bool spoiled_ = false;
  SavedState gathered_;
  int unapplied_ = 0;
  Outcome outcome_;
};

}  // namespace

float initial_value(std::size_t key, std::size_t element) {
  return static_cast<float>((key + element) % 13);
}

float pushed_value(int worker, int round, std::size_t key, std::size_t element) {
  return static_cast<float>((worker * 7 + round * 3 + key + element) % 11) - 5;
}

double pushed_weight(int worker, int round) { return (worker + 2 * round + 1) % 4; }

Outcome simulate(const Scenario& scenario) { return FixedSimulation(scenario).run(); }

}  // namespace paceline::test
