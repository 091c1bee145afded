#include "scheduler/verdict/forecast.h"

#include <algorithm>
#include <cmath>

namespace paceline::verdict {
namespace {

// Even a batch that is ready takes a moment to fetch.
constexpr double kNoticeable = 0.02;

// A step that shows what the exchange costs.
struct TypicalStep {
  double devices = 0;
  double waits = 0;  // for the exchange
  double unevenness = 0;
  double checkpoints = 0;
};

// In sync mode only the slowest worker's does. In async mode it is the mean of all steps taken.
TypicalStep typical_step(const Breakdown& job, bool async) {
  if (!async) {
    const WorkerLoad& slowest = *std::ranges::max_element(job.workers, {}, &WorkerLoad::own);
    return {slowest.devices(), slowest.exchange(), slowest.parts[kStraggler],
            slowest.parts[kCheckpoint]};
  }
  TypicalStep mean;
  for (const WorkerLoad& worker : job.workers) {
    const double weight = job.step / worker.step / static_cast<double>(job.workers.size());
    mean.devices += weight * worker.devices();
    mean.waits += weight * worker.exchange();
    mean.unevenness += weight * worker.parts[kStraggler];
    mean.checkpoints += weight * worker.parts[kCheckpoint];
  }
  return mean;
}

}  // namespace

Forecast::Forecast(const Breakdown& job, bool async)
    : now_{.async = async, .link = job.link_time(), .server = job.server_time()} {
  for (const WorkerLoad& worker : job.workers) {
    const double waits = worker.input_wait();
    // A loader that is waited for sets the pace, whatever it says of itself.
    const double input = waits > std::max(worker.exchange(), kNoticeable * worker.step)
                             ? worker.devices() + waits + worker.exchange()
                         : worker.input ? worker.input->whole
                                        : 0;
    now_.workers.push_back({worker.batch, worker.devices(), std::min(input, worker.step)});
  }
  const TypicalStep typical = typical_step(job, async);
  double& slower = now_.link >= now_.server && !job.links.empty() ? now_.link : now_.server;
  slower = std::max(slower, typical.waits);
  if (typical.devices > 0 && slower > 0) {
    exposed_ = std::min({std::max(typical.devices + typical.waits - slower, 0.0) / typical.devices,
                         std::sqrt(typical.waits / slower), 1.0});
    // Only a run in which the exchange is the longer has seen it stand still.
    const double filling =
        slower > typical.devices ? std::min(exposed_ * typical.devices / 2, slower) : 0;
    stalled_ = filling / slower;
    unhidden_ = exposed_ - filling / typical.devices;
  }
  now_.unevenness = typical.unevenness;
  now_.checkpoints = typical.checkpoints;
  if (const double modelled = unscaled_rate(now_); modelled > 0) scale_ = job.rate / modelled;
}

// While the exchange is the longer, it stands still for a time. That is computing which it cannot
// overlap, or the filling of its own pipeline. One run cannot tell which, so each gets half.
//
// While computing is the longer, only the first layers' share of the exchange shows. That is about
// as large as `exposed_` in a network whose parameters come first, and far smaller in others.
double Forecast::step_of(const Stages::Worker& worker, double exchange) const {
  return std::max({worker.input, exchange + unhidden_ * worker.devices + stalled_ * exchange,
                   worker.devices + exposed_ * exposed_ * exchange, 1e-9});
}

double Forecast::unscaled_rate(const Stages& stages) const {
  const double exchange = std::max(stages.link, stages.server);
  double samples = 0;
  double slowest = 1e-9;
  double sum_of_rates = 0;
  for (const Stages::Worker& worker : stages.workers) {
    const double alone = stages.streamed ? std::max({worker.input, worker.devices, exchange, 1e-9})
                                         : step_of(worker, exchange);
    const double step = alone + stages.unevenness + stages.checkpoints;
    samples += worker.batch;
    slowest = std::max(slowest, step);
    sum_of_rates += worker.batch / step;
  }
  return stages.async ? sum_of_rates : samples / slowest;
}

}  // namespace paceline::verdict
