#include "worker/kvstore/local/schedule.h"

#include <numeric>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

// Under a quorum a worker trains on while a reply is late, for up to so many periods.
constexpr std::uint64_t kMostPeriodsLate = 3;
// A round's grace is a turn, but it leaves a slower worker the time to end its step and send.
constexpr std::uint64_t kLeastGraceSteps = 4;
constexpr Seconds kLeastGrace{0.5};
// A worker that has to wait has the round ended without a majority after so many graces.
constexpr double kGracesToInsist = 4;

// Sorts them, and joins those that adjoin both in their tensor and in memory.
std::vector<WeightsPiece> joined_pieces(std::vector<WeightsPiece> pieces) {
  std::ranges::sort(
      pieces, {}, [](const WeightsPiece& piece) { return std::pair(piece.tensor, piece.offset); });
  std::vector<WeightsPiece> runs;
  for (const WeightsPiece& piece : pieces) {
    WeightsPiece* last = runs.empty() ? nullptr : &runs.back();
    if (last != nullptr && last->tensor == piece.tensor && last->keep == piece.keep &&
        last->offset + last->values.size() == piece.offset &&
        last->values.data() + last->values.size() == piece.values.data()) {
      last->values = {last->values.data(), last->values.size() + piece.values.size()};
    } else {
      runs.push_back(piece);
    }
  }
  return runs;
}

}  // namespace

TurnSchedule::TurnSchedule(const Fragments& fragments, const LocalOptions& options, bool has_quorum,
                           bool joins)
    : fragments_(&fragments),
      period_(options.period),
      delay_(options.delay.value()),
      has_quorum_(has_quorum),
      falls_in_(joins),
      merging_(options, has_quorum),
      chunks_(fragments.chunks().size()) {}

std::uint64_t TurnSchedule::due_at(std::uint64_t turn) const {
  return (turn * period_ + fragments_->count() - 1) / fragments_->count();
}

void TurnSchedule::step(std::uint64_t samples, Time now) {
  ++done_.steps;
  done_.samples += samples;
  ++clock_;
  if (const std::optional<Time> before = std::exchange(stepped_, now)) {
    // A pause, as for a validation, counts for little.
    const Seconds length = std::min<Seconds>(now - *before, 2 * step_time_ + kLeastGrace);
    constexpr std::uint64_t kRemembered = 8;
    step_time_ += (length - step_time_) / std::min(done_.steps - 1, kRemembered);
  }
}

TurnSchedule::TripPtr TurnSchedule::begin(Trip::Kind kind, std::span<const std::uint32_t> chunks,
                                          std::uint64_t turn) {
  auto trip = std::make_shared<Trip>(Trip{.kind = kind, .turn = turn, .step = done_.steps});
  for (const std::uint32_t chunk : chunks) {
    ChunkState& state = chunks_[chunk];
    // A late push may end a round before this worker's turn. Another would be late again.
    if (state.trip || (turn > 0 && turn <= state.answered_in)) continue;
    state.trip = trip;
    state.leg = trip->legs.size();
    Trip::Leg& leg = trip->legs.emplace_back(Trip::Leg{.chunk = chunk});
    if (kind == Trip::Kind::kFetch) continue;
    const Count sent = std::exchange(state.sent, done_);
    leg.weight = static_cast<double>(done_.samples - sent.samples);
    leg.fraction = static_cast<float>(std::min(done_.steps - sent.steps, period_)) /
                   static_cast<float>(period_);
  }
  if (trip->legs.empty()) return nullptr;
  trip->number = ++begun_;
  trip->unanswered = trip->legs.size();
  trips_.push_back(trip);
  if (kind == Trip::Kind::kFetch) return trip;
  if (spare_memory_.empty()) spare_memory_.emplace_back(fragments_->largest());
  trip->memory = std::move(spare_memory_.back());
  spare_memory_.pop_back();
  std::span<float> rest = trip->memory;
  for (Trip::Leg& leg : trip->legs) {
    leg.values = rest.first(fragments_->chunks()[leg.chunk].extent.count);
    rest = rest.subspan(leg.values.size());
  }
  return trip;
}

TurnSchedule::TripPtr TurnSchedule::begin_turn(std::uint64_t turn) {
  return begin(Trip::Kind::kTurn, fragments_->members((turn - 1) % fragments_->count()), turn);
}

TurnSchedule::TripPtr TurnSchedule::next_turn() {
  if (called_ > taken_) {
    clock_ = std::max(clock_, due_at(called_));
    const std::uint64_t to_take = std::exchange(falls_in_, false) ? 0 : fragments_->count();
    taken_ = std::max(taken_, called_ - std::min(called_, to_take));
  }
  while (due_at(taken_ + 1) <= clock_) {
    if (TripPtr trip = begin_turn(++taken_)) return trip;
  }
  return nullptr;
}

TurnSchedule::TripPtr TurnSchedule::begin_closing(std::size_t fragment) {
  const std::span<const std::uint32_t> chunks = fragments_->members(fragment);
  // Under a quorum, others may have something to send.
  if (!has_quorum_ && (chunks.empty() || chunks_[chunks.front()].sent.steps == done_.steps))
    return nullptr;
  return begin(Trip::Kind::kClosing, chunks);
}

TurnSchedule::TripPtr TurnSchedule::begin_restart(std::size_t fragment, bool has_values) {
  TripPtr trip = begin(Trip::Kind::kRestart, fragments_->members(fragment));
  if (!trip) return nullptr;
  for (Trip::Leg& leg : trip->legs) leg.weight = has_values ? 1 : 0;
  return trip;
}

TurnSchedule::TripPtr TurnSchedule::begin_fetch() {
  std::vector<std::uint32_t> all(chunks_.size());
  std::iota(all.begin(), all.end(), 0);
  return begin(Trip::Kind::kFetch, all);
}

WeightsPiece TurnSchedule::piece_of(const Trip::Leg& leg) const {
  const Fragments::Chunk& chunk = fragments_->chunks()[leg.chunk];
  return {chunk.tensor, chunk.extent.offset, leg.values, merging_.keep(chunk.averaged)};
}

std::vector<WeightsPiece> TurnSchedule::pieces_of(const Trip& trip) const {
  std::vector<WeightsPiece> pieces;
  pieces.reserve(trip.legs.size());
  for (const Trip::Leg& leg : trip.legs) pieces.push_back(piece_of(leg));
  return joined_pieces(std::move(pieces));
}

void TurnSchedule::release_memory(Trip& trip) {
  if (!trip.memory.empty()) spare_memory_.push_back(std::exchange(trip.memory, {}));
}

void TurnSchedule::on_coded(Trip& trip) {
  trip.coded = true;
  if (trip.kind != Trip::Kind::kTurn) release_memory(trip);
}

void TurnSchedule::on_sent(std::uint64_t trip, Time now) {
  for (const TripPtr& each : trips_) {
    if (each->number == trip) each->left = now;
  }
}

std::pair<TurnSchedule::TripPtr, Trip::Leg*> TurnSchedule::find(std::uint32_t chunk) const {
  const ChunkState& state = chunks_[chunk];
  return {state.trip, &state.trip->legs[state.leg]};
}

const Trip* TurnSchedule::on_answered(std::uint32_t chunk) {
  const auto [trip, leg] = find(chunk);
  leg->stage = Trip::Stage::kAnswered;
  chunks_[chunk].answered_in = called_;
  return --trip->unanswered == 0 ? trip.get() : nullptr;
}

bool TurnSchedule::awaits_reply() const {
  const std::uint64_t allowed = has_quorum_ ? kMostPeriodsLate * period_ : delay_;
  return std::ranges::any_of(trips_, [&](const TripPtr& trip) {
    return trip->unanswered > 0 && done_.steps - trip->step >= allowed;
  });
}

bool TurnSchedule::all_answered() const {
  return std::ranges::all_of(trips_, [](const TripPtr& trip) { return trip->unanswered == 0; });
}

std::vector<WeightsPiece> TurnSchedule::take_merges(bool all) {
  std::vector<WeightsPiece> pieces;
  trips_.remove_if([&](const TripPtr& trip) {
    if (!all && !has_quorum_ && done_.steps - trip->step < delay_) return false;
    // A merge may stall a device, so a part is merged only of a trip that has outlasted its grace.
    if (trip->unanswered > 0 && trip->urge == Trip::Urge::kNone) return false;
    for (Trip::Leg& leg : trip->legs) {
      if (leg.stage != Trip::Stage::kAnswered) continue;
      leg.stage = Trip::Stage::kMerged;
      chunks_[leg.chunk].trip.reset();
      if (trip->kind == Trip::Kind::kTurn) pieces.push_back(piece_of(leg));
    }
    if (trip->unanswered == 0) release_memory(*trip);
    return trip->unanswered == 0;
  });
  return joined_pieces(std::move(pieces));
}

Seconds TurnSchedule::grace() const {
  const std::uint64_t steps = std::max(period_ / fragments_->count(), kLeastGraceSteps);
  return std::max(kLeastGrace, step_time_ * static_cast<double>(steps));
}

std::vector<TurnSchedule::Urge> TurnSchedule::take_urges(Time now, Waiting waiting) {
  std::vector<Urge> urges;
  if (!has_quorum_) return urges;
  for (const TripPtr& trip : trips_) {
    if (trip->kind != Trip::Kind::kTurn || trip->unanswered == 0 || !trip->left) continue;
    const double graces = (now - *trip->left) / grace();
    const bool insists = (waiting == Waiting::kForAll && graces >= 1) ||
                         (waiting == Waiting::kForLateReply && graces >= kGracesToInsist);
    const Trip::Urge urge = insists ? Trip::Urge::kInsists : Trip::Urge::kDue;
    if (graces < 1 || urge <= trip->urge) continue;
    trip->urge = urge;
    urges.push_back({trip->number, insists});
    for (const Trip::Leg& leg : trip->legs) {
      if (leg.stage == Trip::Stage::kAway) urges.back().chunks.push_back(leg.chunk);
    }
  }
  return urges;
}

// The counts of work; each fragment's when it was last sent; and the turn of each trip.
std::vector<std::uint64_t> TurnSchedule::save() const {
  std::vector<std::uint64_t> numbers{done_.steps, done_.samples};
  for (std::size_t fragment = 0; fragment < fragments_->count(); ++fragment) {
    const std::span<const std::uint32_t> chunks = fragments_->members(fragment);
    const Count sent = chunks.empty() ? Count() : chunks_[chunks.front()].sent;
    numbers.insert(numbers.end(), {sent.steps, sent.samples});
  }
  for (const TripPtr& trip : trips_) numbers.push_back(trip->turn);
  return numbers;
}

void TurnSchedule::load(std::span<const std::uint64_t> numbers) {
  const std::size_t fixed = 2 + 2 * fragments_->count();
  if (numbers.size() < fixed) fail("the saved place in the schedule of local steps is malformed");
  done_ = {numbers[0], numbers[1]};
  clock_ = done_.steps;
  taken_ = clock_ * fragments_->count() / period_;
  for (const std::uint64_t turn : numbers.subspan(fixed)) {
    const TripPtr trip = turn > 0 && turn <= taken_ ? begin_turn(turn) : nullptr;
    if (!trip) fail("the saved place in the schedule of local steps is malformed");
    trip->step = due_at(turn);
    for (const Trip::Leg& leg : trip->legs) on_answered(leg.chunk);
  }
  for (std::size_t fragment = 0; fragment < fragments_->count(); ++fragment) {
    for (const std::uint32_t chunk : fragments_->members(fragment))
      chunks_[chunk].sent = {numbers[2 + 2 * fragment], numbers[3 + 2 * fragment]};
  }
}

}  // namespace paceline
