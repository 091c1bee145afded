#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

namespace paceline {

// A worker's own time for a step, in seconds.
struct StepCost {
  double fixed = 0;
  double per_sample = 0;  // zero: unknown

  double of(std::uint64_t samples) const {
    return fixed + per_sample * static_cast<double>(samples);
  }
};

// The upper one of an even number. There is at least one value.
double median_of(std::vector<double> values);

// Learns one worker's StepCost from its timed steps. It goes by medians, so that single late steps
// change nothing, and starts afresh when the worker's speed or its share has clearly changed.
class WorkerPace {
 public:
  // `noise` is the relative deviation of single steps. Returns whether it has a new speed.
  bool add(std::uint64_t samples, double seconds, double noise);
  // Another worker has a new speed. That is often true of all, so less evidence will do.
  void reconsider(double noise);

  // Whether it has enough steps of the present speed and share for the next two.
  bool is_known() const { return recent_.size() + 1 >= patience_; }
  StepCost cost() const;
  // The true time lies within a factor of one plus this.
  double margin(double noise) const { return margin_of(recent_.size(), noise); }

  // As this worker's steps alone show it.
  double noise() const;

 private:
  static constexpr std::size_t kFewestSteps = 3;
  static constexpr std::size_t kLeastPatience = 4;

  struct Step {
    double samples = 0;
    double seconds = 0;
  };
  struct EarlierShare {
    Step typical;
    std::size_t steps = 0;
  };

  double pace_of(const Step& step) const { return step.seconds / (step.samples + overhead_); }
  double median_pace(std::size_t begin, std::size_t end) const;
  double margin_of(std::size_t steps, double noise) const;
  void begin_share(bool grows);
  void fit_overhead(double noise);
  bool has_new_speed(double noise) const;
  void keep_latest();

  std::deque<Step> recent_;              // at one speed, and at about one share
  std::deque<double> jumps_;             // between successive steps, relative
  std::optional<EarlierShare> earlier_;  // just before those
  double overhead_ = 0;                  // the fixed cost, in samples
  // A new speed is believed after so many steps. It rises while the share goes to and fro.
  std::size_t patience_ = kLeastPatience;
  std::size_t calm_steps_ = 0;     // at this share
  std::optional<bool> has_grown_;  // to it
};

}  // namespace paceline
