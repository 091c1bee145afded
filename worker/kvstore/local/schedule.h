#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "worker/kvstore/local/fragments.h"
#include "worker/kvstore/local/own_weights.h"
#include "worker/kvstore/local/trip.h"

namespace paceline {

// The core of local steps on a worker: what to send, what to merge and when to wait. It touches no
// socket, clock or value. For one thread at a time.
//
// Turn t, from 1, is of fragment (t - 1) mod F, and is due after t * H / F steps, rounded up. Under
// a quorum another worker's call makes it due too, so the fastest sets the pace of the rounds, and
// the others send what they have.
class TurnSchedule {
 public:
  using TripPtr = std::shared_ptr<Trip>;

  // Why the worker waits, which decides how soon it presses a round to end.
  enum class Waiting : std::uint8_t {
    kNo,
    kForLateReply,
    kForAll,  // the others may have stopped stepping
  };
  struct Urge {
    std::uint64_t trip = 0;
    bool insists = false;
    std::vector<std::uint32_t> chunks;
  };

  // `fragments` must outlive it, and `options` are completed. A joiner falls in with the others'
  // turns, and does not make up for earlier ones.
  TurnSchedule(const Fragments& fragments, const LocalOptions& options, bool has_quorum,
               bool joins);

  void step(std::uint64_t samples, Time now);
  void on_call(std::uint64_t turn) { called_ = std::max(called_, turn); }

  // Each of these returns null if there is nothing to send. The caller reads the own weights into
  // the `pieces_of` a trip, and has it coded and sent. A turn leaves out chunks that are still
  // away.
  TripPtr next_turn();
  // These two are for when no trip is left.
  TripPtr begin_closing(std::size_t fragment);
  TripPtr begin_restart(std::size_t fragment, bool has_values);
  TripPtr begin_fetch();
  std::vector<WeightsPiece> pieces_of(const Trip& trip) const;

  void on_coded(Trip& trip);
  void on_sent(std::uint64_t trip, Time now);
  // The trip and leg of a chunk that is away.
  std::pair<TripPtr, Trip::Leg*> find(std::uint32_t chunk) const;
  // Its values are ready for the merge. Returns the trip, if this was its last.
  const Trip* on_answered(std::uint32_t chunk);

  // Whether the next step must not begin before more answers have come.
  bool awaits_reply() const;
  bool all_answered() const;
  // What is due to be merged, or else all that has been answered. The values last until the next
  // trip begins.
  std::vector<WeightsPiece> take_merges(bool all);
  // Under a quorum: what to tell the servers about rounds that take long.
  std::vector<Urge> take_urges(Time now, Waiting waiting);

  const std::list<TripPtr>& trips() const { return trips_; }

  // Without a quorum, when all is answered: the place in the schedule. The values of the trips are
  // the caller's to save, and to fill again after `load`, which throws Error for other numbers.
  std::vector<std::uint64_t> save() const;
  void load(std::span<const std::uint64_t> numbers);

 private:
  // Of this worker's work so far.
  struct Count {
    std::uint64_t steps = 0;
    std::uint64_t samples = 0;
  };
  struct ChunkState {
    Count sent;
    TripPtr trip;  // until it is merged
    std::size_t leg = 0;
    std::uint64_t answered_in = 0;  // the latest turn that had been called then
  };

  std::uint64_t due_at(std::uint64_t turn) const;
  // Of those among `chunks` that are in no trip, and have not been in that turn's round.
  TripPtr begin(Trip::Kind kind, std::span<const std::uint32_t> chunks, std::uint64_t turn = 0);
  TripPtr begin_turn(std::uint64_t turn);
  WeightsPiece piece_of(const Trip::Leg& leg) const;
  void release_memory(Trip& trip);
  Seconds grace() const;

  const Fragments* fragments_;
  std::uint64_t period_;
  std::uint64_t delay_;
  bool has_quorum_;
  bool falls_in_;
  Merging merging_;
  Count done_;
  std::uint64_t clock_ = 0;  // steps, and those that calls have skipped
  std::uint64_t taken_ = 0;  // the last turn
  std::uint64_t called_ = 0;
  std::uint64_t begun_ = 0;  // trips
  std::optional<Time> stepped_;
  Seconds step_time_{0};
  std::vector<ChunkState> chunks_;
  std::list<TripPtr> trips_;  // oldest first
  std::vector<std::vector<float>> spare_memory_;
};

}  // namespace paceline
