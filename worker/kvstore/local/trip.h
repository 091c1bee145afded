#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/base/clock.h"
#include "worker/kvstore/local/local_options.h"

namespace paceline {

// How much of the own weights a merge keeps, as in WeightsPiece.
class Merging {
 public:
  Merging(const LocalOptions& options, bool has_quorum)
      : own_share_(options.own_share), steps_meanwhile_(has_quorum || options.delay != 0) {}

  // Statistics are mixed, since a difference could take them out of their range.
  float keep(bool averaged) const {
    if (averaged) return steps_meanwhile_ ? 0.5F : 0;
    return own_share_.value_or(steps_meanwhile_ ? 1 : 0);
  }

 private:
  std::optional<float> own_share_;
  bool steps_meanwhile_;  // between a push and its merge
};

// Some chunks on their way to the servers and back.
struct Trip {
  enum class Kind : std::uint8_t {
    kTurn,     // a fragment's round in the schedule, whose result is merged
    kClosing,  // a round of all workers, which then take the shared weights
    kRestart,  // the same, but one worker's values replace those
    kFetch,    // in no round
  };
  enum class Stage : std::uint8_t { kAway, kAnswered, kMerged };
  struct Leg {
    std::uint32_t chunk = 0;
    double weight = 0;
    float fraction = 0;  // of a period
    // First the own weights as sent. In a turn, after the answer, what a merge adds.
    std::span<float> values;
    Stage stage = Stage::kAway;
  };
  enum class Urge : std::uint8_t { kNone, kDue, kInsists };

  Kind kind = Kind::kTurn;
  std::uint64_t number = 0;  // among this worker's trips
  std::uint64_t turn = 0;
  std::uint64_t step = 0;  // this worker's count when it began
  std::vector<Leg> legs;
  std::vector<float> memory;  // of their values
  std::size_t unanswered = 0;
  bool coded = false;
  std::optional<Time> left;  // when its last push did
  Urge urge = Urge::kNone;
};

}  // namespace paceline
