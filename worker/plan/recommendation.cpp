#include "worker/plan/recommendation.h"

#include <algorithm>
#include <vector>

#include "common/link/local_period.h"
#include "common/program/member_config.h"

namespace paceline {
namespace {

constexpr double kSmallGain = 1.02;
constexpr double kLargeGain = 1.10;

double speed(const ModelledJob& job) { return predict(job).samples_per_second; }

// Of the ways to add up to one serving host for each worker, the least that is about the fastest.
ModelledJob with_serving_hosts(ModelledJob job) {
  const int shared = job.shared_servers;
  std::vector<ModelledJob> choices{job};
  std::vector<double> speeds{speed(job)};
  while (job.dedicated_servers < std::min(job.workers, kMaxServers - shared)) {
    job.dedicated_servers += 1 + job.dedicated_servers / 16;
    job.dedicated_servers = std::min({job.dedicated_servers, job.workers, kMaxServers - shared});
    for (const int kept : {shared, 0}) {
      job.shared_servers = kept;
      choices.push_back(job);
      speeds.push_back(speed(job));
    }
  }
  const double enough = std::ranges::max(speeds) / kSmallGain;
  return choices[std::ranges::find_if(speeds, [&](double s) { return s >= enough; }) -
                 speeds.begin()];
}

ModelledJob with_local_steps(ModelledJob job) {
  job.shared_servers = std::min(job.worker_hosts(), kMaxServers);
  job.wire_type = Coding::kInt4;
  job.two_bit = false;
  job.local_steps = std::max<std::uint64_t>(job.local_steps, 1);
  job.local_steps =
      std::max(job.local_steps, fitting_local_steps(exchange_seconds(job), job.compute_seconds));
  return job;
}

ModelledJob best_in_sync(const ModelledJob& job) {
  ModelledJob best = job;
  const auto consider = [&](double gain, const auto& change) {
    ModelledJob changed = best;
    change(changed);
    if (speed(changed) > gain * speed(best)) best = changed;
  };
  // One change may pay only after another, as 16 bits do once servers are no longer the limit.
  for (int pass = 0; pass < 2; ++pass) {
    consider(kSmallGain,
             [](ModelledJob& j) { j.shared_servers = std::min(j.worker_hosts(), kMaxServers); });
    consider(kSmallGain, [](ModelledJob& j) { j.wire_type = Coding::kBFloat16; });
    consider(kLargeGain, [](ModelledJob& j) { j.two_bit = true; });
    consider(kLargeGain, [](ModelledJob& j) { j = with_serving_hosts(j); });
  }
  // And a later one may have made 2bit needless.
  if (!job.two_bit) consider(1 / kLargeGain, [](ModelledJob& j) { j.two_bit = false; });
  return best;
}

}  // namespace

ModelledJob recommend(const ModelledJob& job) {
  const bool local = job.local_steps > 0;
  ModelledJob best = local ? job : best_in_sync(job);
  const Prediction now = predict(best);
  if (!local && (now.limit != Limit::kNetwork || now.efficiency * kLinkTooSlowForSync > 1))
    return best;
  ModelledJob changed = with_local_steps(job);
  return speed(changed) > (local ? kSmallGain : kLargeGain) * speed(best) ? changed : best;
}

}  // namespace paceline
