#include "tests/simulation/table_job.h"

#include "tests/simulation/simulated_programs.h"
#include "tests/support/toy_tables.h"
#include "worker/kvstore/control/step_gate.h"

namespace paceline::test {
namespace {

// What a store and a loop around it do, one small thing at a time, with the real cores.
class TableWorker {
 public:
  // `finished` says whether, at the last regroup, all had taken their steps.
  TableWorker(const TableScenario& scenario, int number, const bool& finished,
              std::function<void(const wire::ToScheduler&)> tell)
      : s_(&scenario), number_(number), finished_(&finished), tell_(std::move(tell)) {}

  void on_order(const wire::ToMember& order) {
    if (const auto answer = gate_.on_order(order)) tell_(*answer);
    if (order.has_release() || order.has_terms()) asking_ = false;
    if (order.has_terms()) ends_ = *finished_;
    if (order.has_terms() && !s_->async) step_ = order.terms().step();
    if (!order.has_welcome()) return;
    welcome_ = order.welcome();
    client = std::make_unique<Client>(order);
    wire::ToScheduler message;
    *message.mutable_barrier()->mutable_declaration() = toy_declaration(s_->servers);
    ask(message, &TableWorker::initialise);
  }

  void work(int /*tick*/) {
    if (next_ != nullptr && !asking_ && awaited_ == 0) (this->*next_)();
  }

  bool has_taken_all_steps() const { return step_ >= s_->steps; }
  TableOutcome::Worker outcome() const { return outcome_; }

  std::unique_ptr<Client> client;

 private:
  using Stage = void (TableWorker::*)();
  using Fetches = std::vector<TableFetch>;

  void ask(const wire::ToScheduler& message, Stage then) {
    tell_(message);
    asking_ = true;
    next_ = then;
  }

  void await(std::vector<TableRequest> requests, Stage then) {
    ++awaited_;
    next_ = then;
    client->start({std::move(requests), [this] { --awaited_; }});
  }

  Fetches fetches_for(std::uint64_t step, TableFetch::Kind kind) const {
    Fetches fetches;
    for (std::uint32_t table = 0; table < toy_tables().size(); ++table) {
      fetches.push_back(toy_fetch(table, toy_batch(table, number_, step), true));
      fetches.back().kind = kind;
    }
    return fetches;
  }

  void initialise() {
    client->declare(toy_declaration(s_->servers), welcome_.joining());
    std::vector<TableRequest> requests;
    for (std::uint32_t table = 0; table < toy_tables().size(); ++table) {
      if (welcome_.rank() == 0 && !welcome_.joining()) requests.emplace_back(toy_restart(table));
    }
    await(std::move(requests), &TableWorker::end_init);
  }

  void end_init() {
    wire::ToScheduler message;
    message.mutable_barrier()->set_initialised(true);
    ask(message, &TableWorker::regroup);
  }

  void regroup() {
    if (!client->idle()) return;
    rows_.clear();
    wire::ToScheduler message;
    message.mutable_arrival()->set_step(step_);
    ask(message, &TableWorker::begin_step);
  }

  void begin_step() {
    if (ends_) return read();
    const StepGate::Decision decision = has_taken_all_steps()
                                            ? StepGate::Decision::kRegroup
                                            : gate_.try_begin(s_->async ? 0 : step_);
    if (decision == StepGate::Decision::kWait) return;
    if (decision == StepGate::Decision::kRegroup) {
      next_ = &TableWorker::regroup;
      return;
    }
    plain_.clear();
    if (rows_.empty() || s_->checks_rows) plain_ = fetches_for(step_, TableFetch::Kind::kAll);
    if (rows_.empty()) rows_ = plain_;
    await({plain_.begin(), plain_.end()}, &TableWorker::fetch_ahead);
  }

  void fetch_ahead() {
    for (std::size_t table = 0; table < plain_.size(); ++table) {
      if (plain_[table].target->rows.values != rows_[table].target->rows.values)
        ++outcome_.stale_fetches;
    }
    ahead_ = s_->fetches_ahead ? fetches_for(step_ + 1, TableFetch::Kind::kAhead) : Fetches();
    client->start({{ahead_.begin(), ahead_.end()}, [] {}});
    next_ = &TableWorker::push;
  }

  void push() {
    std::vector<TableRequest> requests;
    for (const TableFetch& fetch : std::exchange(rows_, ahead_))
      requests.emplace_back(toy_push(fetch.table, number_, fetch.target->rows));
    for (TableFetch refresh : ahead_) {
      refresh.kind = TableFetch::Kind::kRefresh;
      requests.emplace_back(refresh);
    }
    client->start(
        Transfer{{.kind = wire::Request::PUSH, .key = kDenseKey}, {.source = {dense_.data()}}});
    outcome_.pushed.push_back(step_++);
    await(std::move(requests), &TableWorker::end_step);
  }

  void end_step() {
    if (client->in_flight() > 0) return;
    ++outcome_.confirmed;
    next_ = &TableWorker::begin_step;
  }

  void read() {
    rows_.clear();
    for (std::uint32_t table = 0; table < toy_tables().size(); ++table)
      rows_.push_back(toy_fetch(table, toy_tables()[table].ids, false));
    await({rows_.begin(), rows_.end()}, &TableWorker::leave);
  }

  void leave() {
    for (const TableFetch& fetch : rows_) outcome_.read.push_back(fetch.target->rows.values);
    wire::ToScheduler message;
    message.mutable_leave();
    tell_(message);
    outcome_.left = true;
    next_ = nullptr;
  }

  const TableScenario* s_;
  int number_;
  const bool* finished_;
  std::function<void(const wire::ToScheduler&)> tell_;
  wire::Welcome welcome_;
  StepGate gate_;
  Stage next_ = nullptr;
  bool asking_ = false;
  int awaited_ = 0;  // batches
  bool ends_ = false;
  std::uint64_t step_ = 0;
  Fetches rows_;  // of this step
  Fetches plain_;
  Fetches ahead_;
  std::vector<float> dense_ = std::vector<float>(kDenseElements, 1);
  TableOutcome::Worker outcome_;
};

class TableSimulation final : public SimulationWithPrograms<TableScenario, TableWorker> {
 public:
  explicit TableSimulation(const TableScenario& scenario)
      : SimulationWithPrograms(scenario, scenario.async ? wire::ASYNC : wire::SYNC,
                               8 * kChunkElements) {}

  TableOutcome run() {
    TableOutcome outcome;
    run_job(outcome);
    outcome.first_shard_moved = s_.backups && job_.shards().map().shards(0).epoch() > 0;
    return outcome;
  }

 private:
  std::shared_ptr<TableWorker> make_program(int number, Tell tell) override {
    return std::make_shared<TableWorker>(s_, number, finished_, std::move(tell));
  }

  void on_job_event(const job_event::Any& event) override {
    if (!std::holds_alternative<job_event::Regrouped>(event)) return;
    finished_ = finished_ || std::ranges::all_of(workers_, [](const Worker& worker) {
                  return !worker.is_member || worker.program->has_taken_all_steps();
                });
  }

  bool finished_ = false;
};

}  // namespace

TableOutcome simulate(const TableScenario& scenario) { return TableSimulation(scenario).run(); }

}  // namespace paceline::test
