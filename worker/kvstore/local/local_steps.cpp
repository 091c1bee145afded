#include "worker/kvstore/local/local_steps.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "common/base/error.h"
#include "common/base/random.h"
#include "worker/kvstore/kvstore.h"
#include "worker/kvstore/local/local_state.h"
#include "worker/kvstore/local/outer_calls.h"

namespace paceline {
namespace {

// Room for all the tensors in the store's memory, one after the other.
std::vector<WeightsPiece> allocate_tensors(KVStore& store, std::span<const LocalTensor> tensors) {
  if (tensors.empty()) fail<UsageError>("local steps need at least one tensor");
  std::uint64_t total = 0;
  for (const LocalTensor& tensor : tensors) {
    validate(tensor.layout);
    total += element_count(tensor.layout.shape);
  }
  std::span<float> rest = store.allocate(total);
  std::vector<WeightsPiece> pieces;
  for (const LocalTensor& tensor : tensors) {
    pieces.push_back({pieces.size(), 0, rest.first(element_count(tensor.layout.shape))});
    rest = rest.subspan(pieces.back().values.size());
  }
  return pieces;
}

std::uint64_t signature_of(std::span<const LocalTensor> tensors, const LocalOptions& options,
                           int workers) {
  auto signature = static_cast<std::uint64_t>(workers);
  const auto add = [&](const std::string& text) {
    for (const char c : text) signature = derive_seed(signature, static_cast<unsigned char>(c));
  };
  add(describe(options));
  for (const LocalTensor& tensor : tensors)
    add(fmt::format("{} {} {}", tensor.name, element_count(tensor.layout.shape), tensor.averaged));
  return signature;
}

}  // namespace

struct LocalSteps::Impl {
  using Waiting = TurnSchedule::Waiting;

  void await(const std::function<bool(const TurnSchedule&)>& ready, Waiting waiting) const {
    calls->await(ready, waiting, [this] { own->while_waiting(); });
  }

  void send(const TurnSchedule::TripPtr& trip) const {
    if (trip->kind != Trip::Kind::kFetch) {
      store->before_outer_push(first_name);
      own->read(calls->with_schedule([&](auto& schedule) { return schedule.pieces_of(*trip); }));
    }
    calls->send(trip);
  }

  // Returns whether there were any.
  bool take_turns() const {
    bool any = false;
    while (const auto trip = calls->with_schedule(std::mem_fn(&TurnSchedule::next_turn))) {
      send(trip);
      any = true;
    }
    return any;
  }

  std::vector<WeightsPiece> take_merges(bool all) const {
    return calls->with_schedule([&](TurnSchedule& schedule) { return schedule.take_merges(all); });
  }

  void merge(const std::vector<WeightsPiece>& pieces) const {
    if (!pieces.empty()) own->merge(pieces);
  }

  void merge_what_is_due() const {
    await(std::not_fn(&TurnSchedule::awaits_reply), Waiting::kForLateReply);
    merge(take_merges(false));
  }

  // Returns the merges of all trips.
  std::vector<WeightsPiece> finish_trips() const {
    await(&TurnSchedule::all_answered, Waiting::kForAll);
    return take_merges(true);
  }

  // Under a quorum: until every worker has come here or is lost. Returns the first place among
  // those that came, which is the same on all.
  int meet() const {
    if (!calls->has_quorum()) return 0;
    const std::span<std::int64_t> place = calls->meeting_word();
    place.front() = store->place();
    const Ticket ticket = store->all_reduce(meeting, place, {.op = ReduceOp::kMin});
    Activity::Waiter waiter(store->activity());
    while (!waiter.attempt([&] { return ticket.wait_for(Seconds(0.05)); })) {
      calls->urge(Waiting::kNo);
      own->while_waiting();
    }
    ticket.wait();
    return static_cast<int>(place.front());
  }

  // After a meeting. `begin` makes each fragment's trip. One is coded before the next is read, to
  // save memory. The own weights stay as they are.
  void close_all(
      const std::function<TurnSchedule::TripPtr(TurnSchedule&, std::size_t)>& begin) const {
    for (std::size_t fragment = 0; fragment < calls->fragments().count(); ++fragment) {
      const auto trip =
          calls->with_schedule([&](TurnSchedule& schedule) { return begin(schedule, fragment); });
      if (!trip) continue;
      send(trip);
      await([&](const TurnSchedule& /*schedule*/) { return trip->coded; }, Waiting::kForAll);
    }
    finish_trips();
  }

  void fetch() const {
    if (const auto trip = calls->with_schedule(std::mem_fn(&TurnSchedule::begin_fetch))) send(trip);
    finish_trips();
  }

  KVStore* store = nullptr;
  OwnWeights* own = nullptr;
  std::vector<WeightsPiece> shared;  // each tensor that has elements, whole
  OuterCalls* calls = nullptr;
  std::string first_name;
  std::string meeting;
  std::uint64_t signature = 0;
  bool stepped = false;
};

LocalSteps::LocalSteps(KVStore& store, std::span<const LocalTensor> tensors, OwnWeights& own,
                       const LocalOptions& options)
    : impl_(std::make_unique<Impl>(Impl{&store, &own})) {
  const LocalOptions chosen = completed(options);
  std::vector<WeightsPiece>& shared = impl_->shared = allocate_tensors(store, tensors);
  const std::span<float> values(shared.front().values.data(),
                                shared.back().values.data() + shared.back().values.size());
  std::erase_if(shared, [](const WeightsPiece& piece) { return piece.values.empty(); });
  own.read(shared);
  impl_->calls = &store.init_outer(tensors, values, chosen);
  impl_->first_name = tensors.front().name;
  impl_->signature = signature_of(tensors, chosen, store.num_workers());
  impl_->meeting = fmt::format("local steps from key {}", impl_->calls->first_key());
  store.withdraw_marks("with local steps, only the workers had their own weights");
  impl_->fetch();
  // On a slow link that took a while, and what has changed since is cheap to get.
  if (store.joined_late()) impl_->fetch();
  impl_->merge(shared);
}

LocalSteps::~LocalSteps() = default;

void LocalSteps::after_step(std::uint64_t samples) {
  impl_->stepped = true;
  impl_->store->activity().note_move();
  impl_->calls->with_schedule(
      [&](TurnSchedule& schedule) { schedule.step(samples, Clock::now()); });
  impl_->merge_what_is_due();
  if (impl_->take_turns()) impl_->merge_what_is_due();
  impl_->calls->urge(Impl::Waiting::kNo);
}

// Under a quorum, the last round can be of all workers only once none has another open. By the
// first meeting all have stopped stepping, and have as a rule heard of each other's turns.
void LocalSteps::synchronize() {
  impl_->meet();
  impl_->merge(impl_->take_merges(has_quorum()));
  impl_->take_turns();
  impl_->merge(impl_->finish_trips());
  impl_->meet();
  impl_->close_all(&TurnSchedule::begin_closing);
  impl_->merge(impl_->shared);
}

// The rounds end without a sender that is lost, and some chunks then keep their old values. Only a
// sender that comes to the next meeting is known to have had all its values applied.
void LocalSteps::restart() {
  impl_->finish_trips();
  int first = impl_->meet();
  for (int sender = -1; sender != first; first = impl_->meet()) {
    sender = first;
    impl_->close_all([&](TurnSchedule& schedule, std::size_t fragment) {
      return schedule.begin_restart(fragment, impl_->store->place() == sender);
    });
  }
  impl_->merge(impl_->shared);
}

void LocalSteps::await_rounds() {
  impl_->await(&TurnSchedule::all_answered, Impl::Waiting::kForAll);
}

void LocalSteps::read_shared(std::size_t tensor, std::span<float> values) const {
  const std::span<const Extent> tensors = impl_->calls->fragments().tensors();
  if (tensor >= tensors.size() || tensors[tensor].count != values.size())
    fail("local steps have no tensor number {} of {} elements", tensor, values.size());
  impl_->calls->with_shared(
      [&](SharedWeights& shared) { std::ranges::copy(shared.tensor(tensor), values.begin()); });
}

bool LocalSteps::has_quorum() const { return impl_->calls->has_quorum(); }

void LocalSteps::save(const std::string& name) {
  if (!impl_->store->checkpoints()) return;
  if (has_quorum()) return synchronize();
  await_rounds();
  LocalState{name, impl_->signature}.write(*impl_->store, *impl_->calls, *impl_->own);
}

bool LocalSteps::restore(const std::string& name) {
  if (impl_->stepped) fail("local steps can be restored only before their first step");
  return !has_quorum() &&
         LocalState{name, impl_->signature}.read(*impl_->store, *impl_->calls, *impl_->own);
}

}  // namespace paceline
