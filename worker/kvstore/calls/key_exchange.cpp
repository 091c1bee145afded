#include "worker/kvstore/calls/key_exchange.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

KeyTable::Rules key_rules(const StoreConfig& config, const JobConnection& job) {
  const wire::Welcome& welcome = job.welcome();
  const bool lone_worker =
      welcome.workers() == 1 && welcome.min_workers() == 0 && welcome.mode() == wire::SYNC;
  return {.servers = welcome.servers_size(),
          .async = job.type().async,
          .resident = job.type().reduces_on_device &&
                      (job.alone() || (config.lone_worker_updates && lone_worker)),
          .wire_type = config.wire_type,
          .compression = config.compression};
}

}  // namespace

KeyExchange::KeyExchange(const StoreConfig& config, JobConnection& job)
    : job_(&job),
      arena_(std::bind_front(&Cluster::map_segment, &job.cluster())),
      keys_(key_rules(config, job), arena_),
      pipeline_(job.type().reduces_on_device, arena_, keys_, job.cluster(), job, job.accounts()) {
  job.connect(pipeline_);
}

std::span<float> KeyExchange::allocate(std::size_t count) {
  if (count > kMaxKeyElements) fail("cannot allocate more than {} floats at once", kMaxKeyElements);
  return job_->guarded([&] { return arena_.allocate(count, Arena::Use::kCaller); });
}

std::uint32_t KeyExchange::init(std::span<const KeyInit> inits, const std::string& coding) {
  const auto turn = job_->take_turn();
  keys_.begin_init();
  KeyTable::Added added = job_->guarded([&] { return keys_.add(inits); });
  const std::uint32_t first = added.calls.empty() ? 0 : added.calls.front().key->number;
  wire::Barrier declared;
  *declared.mutable_declaration() = added.declaration;
  declared.set_coding(coding.empty() ? keys_.describe_coding() : coding);
  declared.set_resident(std::ranges::any_of(added.calls, std::identity(), &KeyCall::resident));
  declared.set_zeros(std::ranges::all_of(inits, &KeyInit::zeros));
  agree_on(declared, [&](bool initialises) {
    if (initialises) pipeline_.submit(std::move(added.calls)).wait();
  });
  return first;
}

void KeyExchange::init_tables(std::span<const wire::Key> tables, const Initialiser& initialise) {
  const auto turn = job_->take_turn();
  const std::uint32_t first = keys_.begin_init();
  wire::Barrier declared;
  *declared.mutable_declaration() = job_->guarded([&] { return keys_.add_tables(tables); });
  declared.set_coding(keys_.describe_coding());
  agree_on(declared, [&](bool initialises) { initialise(first, initialises); });
}

void KeyExchange::agree_on(const wire::Barrier& declared,
                           const std::function<void(bool)>& initialise) {
  const bool initialises = job_->barrier(declared).initialises();
  try {
    job_->cluster().declare(declared.declaration());
  } catch (const std::exception&) {
    job_->on_failure(std::current_exception());
    throw;
  }
  initialise(initialises);
  wire::Barrier initialised;
  initialised.set_initialised(true);
  initialised.set_zeros(declared.zeros());
  job_->barrier(std::move(initialised));
  keys_.end_init();
}

}  // namespace paceline
