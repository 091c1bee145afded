#include "tests/simulation/local_job.h"

#include "tests/simulation/local_worker.h"
#include "tests/simulation/simulated_programs.h"

namespace paceline::test {
namespace {

class LocalSimulation final : public SimulationWithPrograms<LocalScenario, LocalWorker> {
 public:
  explicit LocalSimulation(const LocalScenario& scenario)
      : SimulationWithPrograms(scenario, scenario.min_workers > 0 ? wire::ASYNC : wire::SYNC,
                               std::ranges::max(scenario.sizes)) {
    for (const std::uint64_t size : s_.sizes) outcome_.saved.emplace_back(size);
  }

  LocalOutcome run() {
    run_job(outcome_);
    return outcome_;
  }

 private:
  std::shared_ptr<LocalWorker> make_program(int number, Tell tell) override {
    return std::make_shared<LocalWorker>(s_, number, progress_, std::move(tell));
  }

  void before_workers(int tick) override {
    for (const LocalScenario::Pause& pause : s_.pauses) {
      if (tick == pause.from || tick == pause.until)
        workers_[pause.worker].paused = tick == pause.from;
    }
  }

  void after_workers() override {
    progress_.all_drained =
        progress_.all_drained ||
        (progress_.closes && std::ranges::all_of(workers_, [](const Worker& worker) {
           return !worker.is_member || worker.program->is_drained();
         }));
  }

  void on_job_event(const job_event::Any& event) override {
    if (const auto* received = std::get_if<job_event::Received>(&event)) {
      collect(received->packet);
    } else if (std::holds_alternative<job_event::Regrouped>(event)) {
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

  LocalWorker::Progress progress_;
  LocalOutcome outcome_;
};

}  // namespace

LocalOutcome simulate(const LocalScenario& scenario) { return LocalSimulation(scenario).run(); }

}  // namespace paceline::test
