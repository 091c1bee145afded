#pragma once

#include <vector>

#include "scheduler/verdict/breakdown.h"

namespace paceline::verdict {

// How long each stage of a job takes in a step. They run side by side.
struct Stages {
  struct Worker {
    double batch = 0;
    double devices = 0;
    double input = 0;
  };

  bool async = false;
  bool streamed = false;        // as with local steps: no layer waits for its own exchange
  std::vector<Worker> workers;  // in the breakdown's order
  double link = 0;
  double server = 0;
  double unevenness = 0;   // what even the slowest worker waits for others
  double checkpoints = 0;  // the time for which they hold up a step, on average
};

// The speed that a job would have with other stages. It is fitted to the job as measured: how much
// of the exchange hides behind computing depends on the network's layers, and is taken from there.
class Forecast {
 public:
  // `job` has workers.
  Forecast(const Breakdown& job, bool async);

  const Stages& now() const { return now_; }
  double rate(const Stages& stages) const { return scale_ * unscaled_rate(stages); }

 private:
  double step_of(const Stages::Worker& worker, double exchange) const;
  double unscaled_rate(const Stages& stages) const;

  Stages now_;
  double exposed_ = 0;  // the share of the computing that a long exchange cannot overlap
  // That time is this share of the computing, and this of the exchange.
  double unhidden_ = 0;
  double stalled_ = 0;
  double scale_ = 1;
};

}  // namespace paceline::verdict
