#include <deque>
#include <set>

#include "scheduler/checkpoint/checkpoint_coordinator.h"
#include "tests/scheduler/checkpoint/whole_checkpoint.h"
#include "tests/server/core_cluster.h"
#include "tests/simulation/simulation.h"
#include "tests/support/catch.h"
#include "tests/support/whole_steps.h"

namespace paceline::test {
namespace {

struct Death {
  std::uint64_t seed = 1;
  int tick = -1;
  std::set<int> workers;
  bool small_shards = true;  // so they keep a copy of some steps
  bool clips = false;
};

// Two workers train as the trainer does, mark each step, and take one ordinary checkpoint.
class MarkingJob final : public Simulation {
 public:
  static constexpr std::uint64_t kSteps = 7;
  static constexpr std::uint64_t kCheckpointStep = 3;
  inline static const std::vector<std::uint64_t> kKeySizes{5, kChunkElements + 9, 300, 40};

  explicit MarkingJob(Death death)
      : Simulation(death.seed, config()),
        death_(std::move(death)),
        coordinator_(config(), {}, std::nullopt, sink,
                     {[] { return 0; }, [](auto) { return ""; },
                      [this](const std::string& line) { printed += line; },
                      [this](const std::string& line) { printed += line; },
                      [this](const std::string& line) { printed += line; }}) {
    for (int rank = 0; rank < 2; ++rank) {
      tell(name('s', rank), join(wire::SERVER, rank));
      tell(name('w', rank), join(wire::WORKER, rank));
    }
    while (!job_.ended() || job_.holds_members()) {
      if (tick_ == death_.tick) kill();
      for (int rank = 0; rank < 2; ++rank) {
        serve(rank);
        work(rank);
      }
      coordinator_.steer(job_, Time(Seconds(tick_ * 0.01)));
      deliver_and_schedule();
      invariant(++tick_ < 5000, "the job hangs");
    }
  }

  int ticks() const { return tick_; }

  MemorySink sink;
  std::string printed;
  std::map<std::uint64_t, std::vector<Floats>> weights;  // as worker 0 has seen them, by step
  std::uint64_t steps_at_death = 0;

 private:
  struct Worker {
    std::optional<Client> client;
    std::vector<Floats> values;
    int barriers = 0;
    bool training = false;
    bool gone = false;
    bool awaits_checkpoint = false;
    std::uint64_t step = 0;
    std::size_t unpushed = 0;  // keys
    int busy_until = 0;        // with its forward pass
    WholeSteps steps{[this](const Transfer& transfer) { client->start(transfer); }};
  };

  static JobConfig config() {
    JobConfig config{.workers = 2, .servers = 2};
    config.checkpoints.set_enabled(true);
    return config;
  }
  static std::string name(char role, int rank) { return role + std::to_string(rank); }

  void kill() {
    steps_at_death = std::min(workers_[0].step, workers_[1].step);
    for (const int rank : death_.workers) {
      workers_[rank].gone = true;
      hang_up(name('w', rank));
    }
  }

  void on_event(const job_event::Any& event) override { coordinator_.on_event(event); }

  void on_order(const Order& order) override {
    const int rank = number_of(order.peer);
    if (!is_worker(order.peer)) {
      if (order.message.has_welcome()) {
        shards_[rank].emplace(order.message, death_.small_shards ? 1 << 30 : 1 << 17);
      } else if (shards_[rank]) {
        for (auto& packet : shards_[rank]->on_order(order.message)) tell(order.peer, packet);
      }
      return;
    }
    Worker& worker = workers_[rank];
    worker.gone = worker.gone || order.message.has_stop();
    if (worker.gone) return;
    if (order.message.checkpoint().gathered()) worker.awaits_checkpoint = false;
    if (order.message.has_welcome()) {
      worker.client.emplace(order.message);
      for (const std::uint64_t size : kKeySizes) worker.values.emplace_back(size);
      Packet<wire::ToScheduler> packet;
      *packet.header.mutable_barrier()->mutable_declaration() = declaration(kKeySizes, 2);
      tell(order.peer, packet);
    } else if (order.message.has_release() && ++worker.barriers == 1) {
      worker.client->declare(declaration(kKeySizes, 2));
      for (std::uint32_t key = 0; rank == 0 && key < kKeySizes.size(); ++key)
        start(worker, {.kind = wire::Request::INIT}, key);
    } else if (order.message.has_release()) {
      worker.training = true;
    }
  }

  void start(Worker& worker, KeyRequest request, std::uint32_t key) const {
    request.key = key;
    float* data = worker.values[key].data();
    const Buffers buffers{.source = {data}, .target = {data}};
    if (death_.clips && request.pushes())
      return worker.steps.push(request, buffers, kKeySizes[key]);
    worker.client->start({request, buffers});
  }

  void tell_part(int rank, const std::function<void(wire::CheckpointPart&)>& fill) {
    Packet<wire::ToScheduler> packet;
    fill(*packet.header.mutable_checkpoint());
    tell(name('w', rank), packet);
  }

  void end_step(int rank) {
    Worker& worker = workers_[rank];
    const std::string state = "before step " + std::to_string(worker.step);
    if (rank == 0) weights[worker.step] = worker.values;
    worker.client->mark_step(worker.step);
    tell_part(rank, [&](wire::CheckpointPart& part) {
      part.mutable_mark()->set_step(worker.step);
      part.mutable_mark()->set_program_state(state);
    });
    worker.unpushed = kKeySizes.size();
    worker.busy_until = tick_ + 8;
    if (worker.step != kCheckpointStep) return;
    worker.client->mark_snapshot(1);
    worker.awaits_checkpoint = true;
    tell_part(rank, [&](wire::CheckpointPart& part) {
      part.set_number(1);
      part.set_step(worker.step);
      part.set_program_state(state);
      part.mutable_contents();
      part.set_last(true);
    });
  }

  void train(int rank) {
    Worker& worker = workers_[rank];
    if (worker.unpushed == 0 && worker.client->in_flight() == 0) end_step(rank);
    if (worker.step == kSteps && worker.unpushed > 0 && !worker.awaits_checkpoint) {
      Packet<wire::ToScheduler> packet;
      packet.header.mutable_leave();
      tell(name('w', rank), packet);
      worker.training = false;
    }
    if (worker.step == kSteps || worker.unpushed == 0 || tick_ < worker.busy_until || chance(2))
      return;
    const auto key = static_cast<std::uint32_t>(--worker.unpushed);
    for (float& value : worker.values[key]) value = value / 4 + static_cast<float>(1 + rank + key);
    start(worker, push_pull(kMomentum), key);
    if (worker.unpushed > 0) return;
    if (death_.clips) worker.steps.commit({.max_norm = 1});
    ++worker.step;
  }

  void work(int rank) {
    Worker& worker = workers_[rank];
    if (worker.gone || !worker.client) return;
    if (tick_ % 50 == 0) beat(name('w', rank));
    if (worker.barriers == 1 && worker.client->in_flight() == 0) {
      ++worker.barriers;
      Packet<wire::ToScheduler> packet;
      packet.header.mutable_barrier();
      tell(name('w', rank), packet);
    }
    if (worker.training) train(rank);
    for (int to = 0; to < 2; ++to) {
      if (const auto request = worker.client->next_request(to)) {
        network_.send(name('w', rank), name('s', to),
                      [this, to, sent = off_the_wire(*request)] { inboxes_[to].push_back(sent); });
      }
    }
  }

  void serve(int rank) {
    if (!shards_[rank]) return;
    Shard& shard = *shards_[rank];
    if (tick_ % 50 == 0) beat(name('s', rank));
    for (auto& packet : std::exchange(inboxes_[rank], {})) shard.receive(std::move(packet));
    shard.work(network_.random().below(3) * kChunkElements);
    if (auto part = shard.next_checkpoint_part()) tell(name('s', rank), std::move(*part));
    for (int to = 0; to < 2; ++to) {
      if (const auto reply = shard.next_reply(to)) {
        network_.send(name('s', rank), name('w', to),
                      [this, rank, to, sent = off_the_wire(*reply)] {
                        for (const SliceId slice : workers_[to].client->receive(rank, sent))
                          workers_[to].steps.on_finished(slice);
                      });
      }
    }
  }

  Death death_;
  CheckpointCoordinator coordinator_;
  std::array<Worker, 2> workers_;
  std::array<std::optional<Shard>, 2> shards_;
  std::array<std::vector<Packet<wire::ToServer>>, 2> inboxes_;
};

TEST_CASE("whenever workers die the last checkpoint is a whole step of the undisturbed run",
          "[slow]") {
  const std::uint64_t seed = GENERATE(1, 2);
  const bool clips = seed == 2;
  const std::set<int> dying = GENERATE(std::set{0}, std::set{1}, std::set{0, 1});
  const bool small_shards = GENERATE(true, false);
  const MarkingJob undisturbed({.seed = seed, .clips = clips});
  REQUIRE(undisturbed.sink.saved.size() == 1);
  int fresh = 0;
  int trials = 0;
  for (int tick = 0; tick < undisturbed.ticks(); ++tick) {
    CAPTURE(seed, dying, small_shards, tick);
    const MarkingJob job({seed, tick, dying, small_shards, clips});
    for (const WholeCheckpoint& saved : job.sink.saved) {
      REQUIRE(saved.program_state == "before step " + std::to_string(saved.step));
      for (std::size_t key = 0; key < saved.keys.size(); ++key) {
        REQUIRE(same_bytes(saved.arrays.at({key}), undisturbed.weights.at(saved.step)[key]));
        for (const UpdateCounts& counts : saved.keys[key].counts)
          REQUIRE(counts.updates == saved.step);
      }
    }
    if (job.steps_at_death < 2 || job.steps_at_death == MarkingJob::kSteps) continue;
    const std::uint64_t step = job.sink.saved.empty() ? 0 : job.sink.saved.back().step;
    if (small_shards) REQUIRE(step >= last_kept_step(job.steps_at_death - 1));
    if (step + 1 < job.steps_at_death && !small_shards)
      REQUIRE_THAT(job.printed, Says("No last checkpoint"));
    ++trials;
    fresh += step >= job.steps_at_death ? 1 : 0;
  }
  CHECK(fresh > trials / 10);
}

}  // namespace
}  // namespace paceline::test
