#include "worker/kvstore/kvstore.h"

#include <algorithm>
#include <exception>
#include <mutex>
#include <optional>
#include <utility>

#include "common/base/error.h"
#include "common/program/console.h"
#include "worker/kvstore/control/report_encoding.h"
#include "worker/kvstore/store_impl.h"

namespace paceline {
namespace {

std::string text_of(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    return explain(error);
  }
}

bool is_lone_worker(const wire::Welcome& welcome) {
  return welcome.workers() == 1 && welcome.min_workers() == 0 && welcome.mode() == wire::SYNC;
}

}  // namespace

KVStore::Impl::Impl(const StoreConfig& config)
    : type(StoreType::choose(config.type, config.member)),
      alone(config.member.scheduler_host.empty()),
      save_model(config.save_model && (!alone || !config.run_directory.empty())),
      arena([this](std::uint32_t number, std::size_t bytes) {
        return cluster->map_segment(number, bytes);
      }),
      pipeline(type.reduces_on_device, arena,
               {[this](std::vector<Transfer> transfers) { cluster->start(std::move(transfers)); },
                [this](const std::exception_ptr& failure) { fail_job(failure); }, accounts}),
      cluster(open(config)),
      welcome(status.await_answer()),
      keys({welcome.welcome().servers_size(), type.async,
            type.reduces_on_device &&
                (alone || (config.lone_worker_updates && is_lone_worker(welcome.welcome()))),
            config.wire_type, config.compression},
           arena),
      members(static_cast<int>(welcome.welcome().workers())),
      place(static_cast<int>(welcome.welcome().rank())),
      joining(welcome.welcome().joining()) {
  accounts->begin(members, welcome.welcome().servers_size(), welcome.welcome().trace());
  cluster->connect(welcome);
}

KVStore::Impl::~Impl() {
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    abort("an exception ended its program");
  } else if (!status.stopped()) {
    try {
      close();
    } catch (const std::exception& error) {
      warn(fmt::format("the job failed: {}", explain(error)));
      abort(explain(error));
    }
  }
  pipeline.stop();
}

std::unique_ptr<Cluster> KVStore::Impl::open(StoreConfig config) {
  validate(config.compression);
  ClusterEvents events{[this](Packet<wire::ToMember> order) { return on_order(std::move(order)); },
                       [this](const auto& finished) { pipeline.finished(finished); }};
  if (alone) return make_local_cluster(config, std::move(events));
  // The one worker of a job uses its servers whatever the type, so that it gets a run directory.
  if (!type.distributed) config.member.workers = 1;
  wire::Join join;
  join.set_mode(type.async ? wire::ASYNC : wire::SYNC);
  return join_cluster(config, std::move(join), std::move(events));
}

std::optional<wire::ToScheduler> KVStore::Impl::on_order(Packet<wire::ToMember> order) {
  // Parts of a checkpoint come only while the worker is in init, so the store is whole by then.
  if (order.header.checkpoint().has_states()) {
    pipeline.restore_state(keys, {order.header.checkpoint().states(), std::move(order.payloads)},
                           [this] {
                             wire::ToScheduler message;
                             message.mutable_checkpoint()->set_applied(true);
                             cluster->tell(std::move(message));
                           });
    return std::nullopt;
  }
  std::optional<wire::ToScheduler> answer = status.answer(order.header);
  if (const auto failure = status.on_order(order.header)) pipeline.cancel(failure);
  return answer;
}

void KVStore::Impl::tell(wire::ToScheduler message) {
  guarded([&] { cluster->tell(std::move(message)); });
}

wire::ToMember KVStore::Impl::ask(wire::ToScheduler message, Wait cause) {
  return guarded([&] {
    const auto waiting = accounts->wait(cause);
    const std::lock_guard lock(asking_);
    cluster->tell(std::move(message));
    return status.await_answer();
  });
}

void KVStore::Impl::barrier() {
  wire::ToScheduler message;
  message.mutable_barrier();
  ask(std::move(message));
}

void KVStore::Impl::init(std::span<const KeyInit> inits) {
  KeyTable::Added added = guarded([&] { return keys.add(inits); });
  wire::ToScheduler declared;
  *declared.mutable_barrier()->mutable_declaration() = added.declaration;
  declared.mutable_barrier()->set_coding(keys.describe_coding());
  declared.mutable_barrier()->set_resident(
      std::ranges::any_of(added.calls, std::identity(), &KeyCall::resident));
  ask(std::move(declared));
  try {
    cluster->declare(added.declaration);
  } catch (const std::exception&) {
    fail_job(std::current_exception());
    throw;
  }
  if (welcome.welcome().rank() == 0 && !welcome.welcome().joining()) {
    pipeline.submit(std::move(added.calls)).wait();
  }
  wire::ToScheduler initialised;
  initialised.mutable_barrier()->set_initialised(true);
  ask(std::move(initialised));
}

void KVStore::Impl::send_account() {
  wire::ToScheduler message;
  *message.mutable_account() = accounts->take();
  tell(std::move(message));
}

void KVStore::Impl::close() {
  if (status.stopped() && !status.failure()) return;
  guarded([&] {
    pipeline.wait_all();
    status.await_gathered(checkpoints_taken);
    if (save_model) pipeline.hand_over_resident_keys().wait();
    send_account();
    wire::ToScheduler message;
    message.mutable_leave()->set_save_model(save_model);
    cluster->tell(std::move(message));
    if (const std::exception_ptr failure = status.await_stop()) std::rethrow_exception(failure);
  });
}

void KVStore::Impl::abort(const std::string& cause) {
  fail_job(std::make_exception_ptr(Error(cause.empty() ? "aborted" : cause)));
  status.await_stop();
}

void KVStore::Impl::fail_job(const std::exception_ptr& failure) {
  if (!status.record_failure(failure)) return;
  pipeline.cancel(failure);
  wire::ToScheduler message;
  message.mutable_failure()->set_cause(text_of(failure));
  cluster->tell(std::move(message));
}

KVStore KVStore::create(std::string_view type) {
  return KVStore({.type = std::string(type), .member = MemberConfig::from_environment()});
}

KVStore::KVStore(const StoreConfig& config) : impl_(std::make_unique<Impl>(config)) {}
KVStore::KVStore(KVStore&& other) noexcept = default;
KVStore& KVStore::operator=(KVStore&& other) noexcept = default;
KVStore::~KVStore() = default;

const StoreType& KVStore::type() const { return impl_->type; }
int KVStore::rank() const { return static_cast<int>(impl_->welcome.welcome().rank()); }
int KVStore::num_workers() const { return static_cast<int>(impl_->welcome.welcome().workers()); }
int KVStore::num_local_workers() const {
  return static_cast<int>(impl_->welcome.welcome().local_workers());
}
int KVStore::local_rank() const { return static_cast<int>(impl_->welcome.welcome().local_rank()); }
int KVStore::num_local_servers() const {
  return static_cast<int>(impl_->welcome.welcome().local_servers());
}
int KVStore::num_servers() const {
  return impl_->alone ? 0 : impl_->welcome.welcome().servers_size();
}

bool KVStore::updates_on_device() const { return impl_->keys.makes_resident(); }

std::span<float> KVStore::allocate(std::size_t count) {
  if (count > kMaxKeyElements) fail("cannot allocate more than {} floats at once", kMaxKeyElements);
  return impl_->guarded([&] { return impl_->arena.allocate(count, Arena::Use::kCaller); });
}

void KVStore::init(const Key& key, TensorView value) {
  const KeyInit one{key, value};
  impl_->init({&one, 1});
}

void KVStore::init(std::span<const KeyInit> keys) { impl_->init(keys); }

void KVStore::broadcast(const Key& key, TensorView value, Outputs outputs) {
  check_tensors<MutableTensorView>(key.name(), value.count, outputs);
  init(key, value);
  if (!outputs.empty()) pull(key, std::move(outputs)).wait();
  // Without rounds, a fast worker's push could come before a slow one's pull.
  if (type().async) impl_->barrier();
}

void KVStore::set_optimizer(const Optimizer& optimizer) { impl_->keys.set_optimizer(optimizer); }

void KVStore::set_gradient_compression(const GradientCompression& compression) {
  impl_->keys.set_compression(compression);
}

Ticket KVStore::push(const Key& key, Values values, const PushOptions& options) {
  return pushpull(key, std::move(values), {}, options);
}

Ticket KVStore::pull(const Key& key, Outputs outputs, int priority) {
  return impl_->guarded([&] {
    return impl_->pipeline.submit({impl_->keys.pull(key, std::move(outputs), priority)});
  });
}

Ticket KVStore::pull_bucket(std::vector<Pull> bucket, int priority) {
  return impl_->guarded(
      [&] { return impl_->pipeline.submit(impl_->keys.pull(std::move(bucket), priority)); });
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

Ticket KVStore::pushpull(std::vector<PushPull> bucket) {
  return impl_->guarded([&] {
    if (impl_->joining)
      fail("a worker that joins a running job must call regroup before it pushes");
    // Before the push, so that an exception never leaves one under way.
    if (impl_->accounts->due()) impl_->send_account();
    return impl_->pipeline.submit(impl_->keys.pushpull(std::move(bucket)));
  });
}

void KVStore::wait_all() { impl_->pipeline.wait_all(); }

void KVStore::barrier() {
  if (type().async) wait_all();
  impl_->barrier();
}

std::uint64_t KVStore::lease() {
  wire::ToScheduler message;
  message.mutable_lease_request();
  return impl_->ask(std::move(message), Wait::kExchange).lease().number();
}

void KVStore::describe(const RunDescription& description) { impl_->ask(encode(description)); }

void KVStore::report(const StepReport& report) {
  impl_->tell(encode(report));
  impl_->accounts->end_step(report.step, report.samples, report.duration);
  if (impl_->accounts->due()) impl_->send_account();
}

void KVStore::report(const EpochReport& report) { impl_->tell(encode(report)); }
void KVStore::report(const ValidationReport& report) { impl_->tell(encode(report)); }
void KVStore::report(const InputReport& report) { impl_->tell(encode(report)); }

Accounts& KVStore::accounts() { return *impl_->accounts; }

std::string KVStore::await_end() noexcept {
  const std::exception_ptr failure = impl_->status.await_stop();
  return failure ? text_of(failure) : "";
}

void KVStore::close() { impl_->close(); }
void KVStore::abort(const std::string& cause) noexcept { impl_->abort(cause); }
std::size_t KVStore::pending() const { return impl_->pipeline.pending(); }

}  // namespace paceline
