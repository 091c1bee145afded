#include "worker/kvstore/kvstore.h"

#include <array>
#include <atomic>
#include <exception>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "common/base/error.h"
#include "common/program/console.h"
#include "worker/kvstore/calls/activity_reporter.h"
#include "worker/kvstore/calls/checkpoint_period.h"
#include "worker/kvstore/calls/job_collectives.h"
#include "worker/kvstore/calls/job_membership.h"
#include "worker/kvstore/calls/job_reporter.h"
#include "worker/kvstore/calls/key_exchange.h"
#include "worker/kvstore/calls/model_sender.h"
#include "worker/kvstore/calls/step_marks.h"
#include "worker/kvstore/local/outer_calls.h"
#include "worker/kvstore/staging/tensor_checks.h"
#include "worker/kvstore/tables/table_exchange.h"

namespace paceline {
namespace {

[[noreturn]] void refuse_table_with_local_steps(const std::string& table) {
  fail<UsageError>(
      "table '{}' cannot be trained with local steps, since no worker has a copy of it.\n  Leave "
      "out the local steps, or use a dense key.",
      table);
}

}  // namespace

// The parts of a store, and the order in which they start and end.
struct KVStore::Impl final : TableExchange::Store {
  explicit Impl(const StoreConfig& config)
      : job(config),
        exchange(config, job),
        save_model(config.save_model && (!job.alone() || !config.run_directory.empty())) {
    if (job.type().async) marks.obstruct("async workers have no step in common");
    if (exchange.keys().makes_resident()) marks.obstruct("the weights were on the worker's device");
    note_compression(config.compression);
  }

  ~Impl() override {
    if (std::uncaught_exceptions() > exceptions_at_start) {
      abort("an exception ended its program");
    } else if (!job.status().stopped()) {
      try {
        close();
      } catch (const std::exception& error) {
        warn(fmt::format("the job failed: {}", explain(error)));
        abort(explain(error));
      }
    }
  }

  // Runs `action`, which starts a call. `close` waits for that call, or else this one refuses it.
  template <typename Action>
  Ticket start(Action action) {
    return job.guarded([&] {
      if (closing) fail("the store is closed");  // without waiting for the end of `close`
      const std::shared_lock lock(starting);
      if (closing) fail("the store is closed");
      return action();
    });
  }

  void note_compression(const GradientCompression& compression) {
    if (compression.type != GradientCompression().type)
      marks.obstruct("only the workers had what 2-bit compression had yet to send");
  }

  void before_change() {
    marks.before_change(exchange.pipeline());
    membership.note_change();
  }

  Ticket start_call(const std::function<Ticket()>& action) override { return start(action); }

  // Comes before the push, so that an exception never leaves one under way.
  void before_push(const std::string& key) override {
    membership.require_entered("pushes");
    if (!key.empty()) checkpoint_period.note_push(key);
    membership.note_push();
    before_change();
    reporter.send_account_if_due();
  }

  void before_write() override {
    membership.require_entered("writes to a table");
    before_change();
  }

  void note_local_steps() {
    if (const auto all = tables.all(); !all.empty()) refuse_table_with_local_steps(all[0].name());
    local_steps = true;
  }

  void close() {
    closing = true;
    const std::lock_guard lock(starting);
    if (job.status().stopped() && !job.status().failure()) return;
    job.guarded([&] {
      exchange.pipeline().discard_open_steps();
      exchange.pipeline().wait_all();
      job.tables().wait();
      job.collectives().wait_all();
      outer.await_rounds(true);
      membership.await_checkpoint(true);
      if (save_model) exchange.pipeline().hand_over_resident_keys().wait();
      reporter.send_account();
      wire::ToScheduler message;
      message.mutable_leave()->set_save_model(save_model);
      job.cluster().tell(std::move(message));
      if (const auto failure = job.status().await_stop()) std::rethrow_exception(failure);
    });
  }

  void abort(const std::string& cause) {
    job.on_failure(std::make_exception_ptr(Error(cause.empty() ? "aborted" : cause)));
    job.status().await_stop();
  }

  const bool was_one_thread = list_threads().size() == 1;
  JobConnection job;
  StepMarks marks{job};
  KeyExchange exchange;
  TableExchange tables{*this, job, exchange};
  OuterCallsList outer;
  std::atomic<bool> local_steps = false;
  JobMembership membership{job, exchange.pipeline(),
                           [this](wire::Activity& report) { return outer.describe(report); }};
  JobCollectives collectives{job, membership};
  JobReporter reporter{job};
  ModelSender model{job};
  CheckpointPeriod checkpoint_period{job.welcome().checkpoints()};
  std::mutex reading_state;
  std::atomic<bool> closing = false;
  std::shared_mutex starting;
  const bool save_model;
  const int exceptions_at_start = std::uncaught_exceptions();
  ActivityReporter activity_reporter{job, exchange.pipeline(), membership, was_one_thread};
};

KVStore KVStore::create(std::string_view type) {
  const std::string wire_type = environment_variable("PACELINE_WIRE_DTYPE");
  return KVStore({.type = std::string(type),
                  .member = MemberConfig::from_environment(),
                  .wire_type = wire_type.empty() ? DType::kFloat32 : parse_dtype(wire_type)});
}

KVStore::KVStore(const StoreConfig& config) : impl_(std::make_unique<Impl>(config)) {}
KVStore::KVStore(KVStore&& other) noexcept = default;
KVStore& KVStore::operator=(KVStore&& other) noexcept = default;
KVStore::~KVStore() = default;

// The job.

const StoreType& KVStore::type() const { return impl_->job.type(); }
int KVStore::rank() const { return static_cast<int>(impl_->job.welcome().rank()); }
int KVStore::num_workers() const { return static_cast<int>(impl_->job.welcome().workers()); }
int KVStore::local_rank() const { return static_cast<int>(impl_->job.welcome().local_rank()); }
int KVStore::min_workers() const { return static_cast<int>(impl_->job.welcome().min_workers()); }
bool KVStore::joined_late() const { return impl_->job.welcome().joining(); }
bool KVStore::checkpoints() const { return impl_->job.welcome().checkpoints().enabled(); }

int KVStore::num_local_workers() const {
  return static_cast<int>(impl_->job.welcome().local_workers());
}

int KVStore::num_local_servers() const {
  return static_cast<int>(impl_->job.welcome().local_servers());
}

int KVStore::num_servers() const {
  return impl_->job.alone() ? 0 : impl_->job.welcome().servers_size();
}

int KVStore::planned_workers() const {
  const std::uint32_t planned = impl_->job.welcome().planned_workers();
  return planned > 0 ? static_cast<int>(planned) : num_workers();
}

std::uint64_t KVStore::checkpoint_steps() const { return impl_->checkpoint_period.read(); }

std::string KVStore::checkpoint_option() const {
  return impl_->job.welcome().checkpoints().option();
}

double KVStore::stop_timeout() const {
  return checkpoints() ? impl_->job.welcome().checkpoints().stop_seconds() : 0;
}

std::optional<Resumed> KVStore::resumed() const {
  const wire::CheckpointTerms& terms = impl_->job.welcome().checkpoints();
  if (!terms.resumed()) return std::nullopt;
  Resumed resumed{terms.step(), terms.program_state()};
  for (const wire::StatePiece& state : terms.states()) resumed.states[state.name()] = state.bytes();
  return resumed;
}

bool KVStore::checkpoints_asked_by_time() const {
  return impl_->job.welcome().checkpoints().asked_by_time();
}

// Keys.

bool KVStore::updates_on_device() const { return impl_->exchange.keys().makes_resident(); }
std::span<float> KVStore::allocate(std::size_t count) { return impl_->exchange.allocate(count); }
void KVStore::init(std::span<const KeyInit> keys) { impl_->exchange.init(keys); }
void KVStore::init(const Key& key, TensorView value) { init(std::array{KeyInit{key, value}}); }

void KVStore::broadcast(const Key& key, TensorView value, Outputs outputs) {
  check_tensors<MutableTensorView>(key.name(), value.count, outputs);
  const auto turn = impl_->job.take_turn();
  init(key, value);
  if (!outputs.empty()) pull(key, std::move(outputs)).wait();
  // Without rounds, a fast worker's push could come before a slow one's pull.
  if (type().async) impl_->job.barrier();
}

OuterCalls& KVStore::init_outer(std::span<const LocalTensor> tensors, std::span<float> values,
                                const LocalOptions& options) {
  if (impl_->exchange.keys().compresses_pushes()) {
    fail<UsageError>(
        "local steps cannot use 2bit compression.\n  Leave it out, and choose the wire type int4.");
  }
  impl_->note_local_steps();
  const std::uint32_t first_key =
      impl_->exchange.init(key_inits(tensors, values), paceline::describe(options));
  return impl_->outer.add(impl_->job, tensors, first_key, values, options);
}

void KVStore::before_outer_push(const std::string& key) {
  impl_->start([&] {
    impl_->membership.require_entered("takes local steps");
    impl_->checkpoint_period.note_push(key);
    impl_->membership.note_push();
    impl_->before_change();
    return Ticket();
  });
}

void KVStore::set_optimizer(const Optimizer& optimizer) {
  impl_->exchange.keys().set_optimizer(optimizer);
}

void KVStore::set_gradient_compression(const GradientCompression& compression) {
  impl_->exchange.keys().set_compression(compression);
  impl_->note_compression(compression);
}

// Pushes and pulls.

Ticket KVStore::pushpull(std::vector<PushPull> bucket) {
  KeyExchange& exchange = impl_->exchange;
  return impl_->start([&] {
    impl_->before_push(bucket.empty() ? "" : bucket.front().key.name());
    const std::optional<WholeStep> step =
        bucket.empty() ? std::nullopt : bucket.front().options.whole_step;
    return exchange.pipeline().submit(exchange.keys().pushpull(std::move(bucket)), step);
  });
}

void KVStore::check(std::span<const KeyInit> keys) const { impl_->exchange.keys().check_new(keys); }

void KVStore::check(std::vector<PushPull> bucket) const {
  impl_->exchange.keys().pushpull(std::move(bucket));
}

Ticket KVStore::commit(const WholeStep& step, const CommitOptions& options) {
  return impl_->start([&] { return impl_->exchange.pipeline().commit(step, options); });
}

Ticket KVStore::pushpull(const Key& key, Values values, Outputs outputs,
                         const PushOptions& options) {
  std::vector<PushPull> bucket;
  bucket.push_back({key, std::move(values), std::move(outputs), options});
  return pushpull(std::move(bucket));
}

Ticket KVStore::pushpull_in_place(const Key& key, const Outputs& tensors,
                                  const PushOptions& options) {
  return pushpull(key, Values(tensors), tensors, options);
}

Ticket KVStore::push(const Key& key, Values values, const PushOptions& options) {
  return pushpull(key, std::move(values), {}, options);
}

Ticket KVStore::pull_bucket(std::vector<Pull> bucket, int priority) {
  KeyExchange& exchange = impl_->exchange;
  return impl_->start([&] {
    return exchange.pipeline().submit(exchange.keys().pull(std::move(bucket), priority));
  });
}

Ticket KVStore::pull(const Key& key, Outputs outputs, int priority) {
  std::vector<Pull> bucket;
  bucket.push_back({key, std::move(outputs)});
  return pull_bucket(std::move(bucket), priority);
}

Ticket KVStore::inspect(const Key& key, KeyArray array, MutableTensorView output) {
  KeyExchange& exchange = impl_->exchange;
  return impl_->start(
      [&] { return exchange.pipeline().submit({exchange.keys().inspect(key, array, output)}); });
}

Ticket KVStore::overwrite(const Key& key, KeyArray array, TensorView value, UpdateRule rule) {
  KeyExchange& exchange = impl_->exchange;
  return impl_->start([&] {
    impl_->membership.require_entered("overwrites a key");
    impl_->before_change();
    return exchange.pipeline().submit({exchange.keys().overwrite(key, array, value, rule)});
  });
}

ResidentKey KVStore::resident(const Key& key) {
  const KeyInfo& info = impl_->exchange.keys().resident(key);
  ResidentKey found;
  impl_->exchange.pipeline().visit_resident([&](ResidentKeys& keys) { found = keys.view(info); });
  return found;
}

void KVStore::set_resident_updates(const Key& key, std::uint64_t updates) {
  const KeyInfo& info = impl_->exchange.keys().resident(key);
  impl_->exchange.pipeline().visit_resident(
      [&](ResidentKeys& keys) { keys.set_updates(info, updates); });
}

void KVStore::wait_all() {
  impl_->exchange.pipeline().wait_all();
  impl_->job.tables().wait();
  impl_->job.collectives().wait_all();
  impl_->outer.await_rounds(false);
}

void KVStore::barrier() {
  impl_->exchange.pipeline().commit_own_step();
  if (type().async) impl_->exchange.pipeline().wait_all();
  impl_->job.tables().wait(type().async ? TableCalls::Which::kChanges : TableCalls::Which::kWrites);
  impl_->job.barrier();
  impl_->tables.on_meeting();
}

// Tables.

std::vector<Table> KVStore::init_tables(std::span<const TableInit> tables) {
  if (impl_->local_steps && !tables.empty()) refuse_table_with_local_steps(tables[0].key.name());
  return impl_->tables.init(tables, !joined_late() && place() == 0);
}

Table KVStore::table(const Key& key) const { return impl_->tables.find(key); }
std::vector<Table> KVStore::tables() const { return impl_->tables.all(); }
Ticket KVStore::push_rows(std::span<const RowPush> pushes) { return impl_->tables.push(pushes); }

std::vector<LookUp> KVStore::look_up(std::span<const RowRequest> requests,
                                     const LookUpOptions& options) {
  return impl_->tables.look_up(requests, options);
}

void KVStore::row_sparse_pull(const Key& key, const Outputs& outputs, RowIds row_ids) {
  impl_->tables.row_sparse_pull(key, outputs, row_ids);
}

// Values that are no keys.

Ticket KVStore::all_reduce(const std::string& name, std::span<std::int64_t> values,
                           const AllReduceOptions& options) {
  return impl_->start([&] {
    return impl_->collectives.all_reduce(name, std::as_writable_bytes(values), false, options);
  });
}

Ticket KVStore::all_reduce(const std::string& name, std::span<double> values,
                           const AllReduceOptions& options) {
  return impl_->start([&] {
    return impl_->collectives.all_reduce(name, std::as_writable_bytes(values), true, options);
  });
}

Ticket KVStore::all_reduce_rows(const std::string& name, std::span<const std::uint64_t> ids,
                                std::span<const float> values, std::size_t width,
                                std::shared_ptr<Rows> sum, bool mean) {
  return impl_->start([&] {
    return impl_->collectives.all_reduce_rows(name, ids, values, width, std::move(sum), mean);
  });
}

Ticket KVStore::broadcast_bytes(const std::string& name, std::span<std::byte> buffer, int root) {
  return impl_->start([&] { return impl_->collectives.broadcast(name, buffer, root); });
}

void KVStore::save_model(std::span<const ModelTensor> tensors, std::span<const ModelTable> tables) {
  if (!impl_->save_model) return;
  impl_->membership.require_entered("saves the model");
  impl_->model.send(tensors, tables);
}

// Reports.

void KVStore::describe(const RunDescription& description) {
  if (description.local_steps.period > 0) impl_->note_local_steps();
  impl_->reporter.describe(description);
  if (description.local_steps.period > 0)
    impl_->membership.note_local_steps(description.local_steps.leased);
}

void KVStore::report(const StepReport& report) { impl_->reporter.report(report); }
void KVStore::report(const EpochReport& report) { impl_->reporter.report(report); }
void KVStore::report(const ValidationReport& report) { impl_->reporter.report(report); }
void KVStore::report(const InputReport& report) { impl_->reporter.report(report); }
Accounts& KVStore::accounts() { return *impl_->job.accounts(); }

// Membership.

int KVStore::members() const { return impl_->membership.members(); }
int KVStore::place() const { return impl_->membership.place(); }

bool KVStore::begin_step(std::uint64_t step) {
  impl_->checkpoint_period.note_regroup();
  return impl_->membership.begin_step(step);
}

std::uint64_t KVStore::lease() {
  impl_->membership.note_shared_call();
  return impl_->membership.lease(std::nullopt).value();
}

Terms KVStore::regroup(std::uint64_t step, std::string state, bool defers_joiners) {
  impl_->checkpoint_period.note_regroup();
  impl_->marks.settle(impl_->exchange.pipeline());
  impl_->outer.await_rounds(false);
  Terms terms = impl_->membership.regroup(step, std::move(state), defers_joiners);
  impl_->tables.on_meeting();
  return terms;
}

std::optional<std::uint64_t> KVStore::lease_below(std::uint64_t limit) {
  return impl_->membership.lease(limit);
}

void KVStore::start_leases(std::uint64_t next, std::span<const std::uint64_t> open) {
  impl_->membership.start_leases(next, open);
}

void KVStore::set_max_staleness(std::uint64_t updates) {
  impl_->membership.set_max_staleness(updates);
}

void KVStore::checkpoint(std::uint64_t step, std::string program_state) {
  impl_->checkpoint_period.note_checkpoint();
  impl_->outer.await_rounds(true);
  impl_->membership.checkpoint(step, std::move(program_state));
}

void KVStore::write_state(const std::string& name, std::span<const std::byte> bytes) {
  impl_->membership.write_state(name, bytes);
}

void KVStore::read_state(const std::string& name, std::uint64_t offset,
                         std::span<std::byte> bytes) {
  read_saved_state(impl_->job, impl_->reading_state, name, offset, bytes);
}

void KVStore::mark_step(std::uint64_t step, std::string program_state, OwnStates states) {
  impl_->membership.require_entered("marks a step");
  impl_->job.guarded([&] {
    impl_->marks.mark(step, std::move(program_state), std::move(states),
                      impl_->exchange.pipeline());
  });
}

void KVStore::withdraw_marks(const std::string& reason) { impl_->marks.obstruct(reason); }

// The end.

void KVStore::request_stop(int signal) noexcept {
  if (impl_->job.status().stopped()) return;
  wire::ToScheduler message;
  message.mutable_stop_request()->set_signal(signal);
  impl_->job.cluster().tell(std::move(message));
}

std::string KVStore::await_end() noexcept {
  const std::exception_ptr failure = impl_->job.status().await_stop();
  return failure ? explain(failure) : "";
}

bool KVStore::stop_requested() const { return impl_->job.status().stop_is_due(); }
bool KVStore::ended() const {
  return impl_->job.status().stopped() || impl_->job.status().failure();
}
void KVStore::close() { impl_->close(); }
void KVStore::abort(const std::string& cause) noexcept { impl_->abort(cause); }

}  // namespace paceline
