#include "scheduler/verdict/share_advice.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace paceline::verdict {
namespace {

constexpr double kWorthwhileShares = 1.1;
// No worker makes room for more than so many times an equal share.
constexpr double kMostShareGrowth = 4;

double own_stage(const Stages::Worker& worker) {
  return std::max({worker.devices, worker.input, 1e-9});
}

double longest_stage(const Stages& stages) {
  return own_stage(std::ranges::max(stages.workers, {}, own_stage));
}

// Takes a worker's time to grow with its samples.
Stages with_balanced_shares(Stages stages) {
  double batch = 0;
  for (const Stages::Worker& worker : stages.workers) batch += worker.batch;
  const double most = std::max(kMostShareGrowth * batch / std::ssize(stages.workers), 1.0);
  const auto share_within = [&](const Stages::Worker& worker, double seconds) {
    return std::clamp(worker.batch * seconds / own_stage(worker), 1.0, most);
  };
  double too_short = 0;
  double enough = longest_stage(stages);
  for (int halving = 0; halving < 30; ++halving) {
    const double middle = (too_short + enough) / 2;
    double taken = 0;
    for (const Stages::Worker& worker : stages.workers) taken += share_within(worker, middle);
    (taken < batch ? too_short : enough) = middle;
  }
  for (Stages::Worker& worker : stages.workers) {
    const double factor = share_within(worker, enough) / worker.batch;
    worker = {worker.batch * factor, worker.devices * factor, worker.input * factor};
  }
  return stages;
}

bool all_count_samples(const Breakdown& breakdown) {
  return breakdown.counts_samples &&
         std::ranges::all_of(breakdown.workers, [](const auto& one) { return one.batch > 0; });
}

// Those that have no room for the shares of `wanted`.
std::vector<int> capped_workers(const Facts& facts, const Stages& wanted) {
  std::vector<int> ranks;
  for (std::size_t i = 0; i < wanted.workers.size(); ++i) {
    const WorkerLoad& worker = facts.breakdown.workers[i];
    if (facts.job.capped.contains(worker.rank) && wanted.workers[i].batch > worker.batch + 1) {
      ranks.push_back(worker.rank);
    }
  }
  return ranks;
}

}  // namespace

std::optional<Option> better_shares(const Facts& facts) {
  const JobOutline& job = facts.job;
  if (job.async || job.takes_local_steps() || job.observed || !job.phrases.contains("balance") ||
      !all_count_samples(facts.breakdown)) {
    return std::nullopt;
  }
  const Stages stages = with_balanced_shares(facts.before);
  if (longest_stage(facts.before) < kWorthwhileShares * longest_stage(stages)) return std::nullopt;
  if (!job.balanced) return Option{"balance", 0, "with " + facts.phrase("balance"), stages};
  const std::vector<int> capped = capped_workers(facts, stages);
  if (capped.empty()) return std::nullopt;
  double share = 0;
  for (std::size_t i = 0; i < stages.workers.size(); ++i) {
    if (std::ranges::count(capped, facts.breakdown.workers[i].rank) == 0) continue;
    share = std::max(share, std::round(stages.workers[i].batch));
  }
  return Option{"room", share,
                fmt::format("with room for {:g} samples on {}", share,
                            name_members("worker", capped, job.workers)),
                stages};
}

void explain_balanced_straggler(const Facts& facts, Explanation& slow) {
  if (!all_count_samples(facts.breakdown)) return;
  const std::vector<int> capped = capped_workers(facts, with_balanced_shares(facts.before));
  slow.finding.evidence += capped.empty()
                               ? " Its share is as small as it can be, or its speed keeps changing."
                               : fmt::format(" Shares follow the speeds, but {} can take no more.",
                                             name_members("worker", capped, facts.job.workers));
  if (std::optional<Option> room = better_shares(facts)) slow.options.push_back(std::move(*room));

  const auto is_slow = [&](std::size_t i) {
    return std::ranges::count(slow.finding.workers, facts.breakdown.workers[i].rank) > 0;
  };
  Stages mended = facts.before;
  std::vector<double> paces;  // of the others, in seconds a sample
  for (std::size_t i = 0; i < mended.workers.size(); ++i) {
    if (!is_slow(i)) paces.push_back(mended.workers[i].devices / mended.workers[i].batch);
  }
  if (paces.empty()) return;
  std::ranges::sort(paces);
  for (std::size_t i = 0; i < mended.workers.size(); ++i) {
    if (is_slow(i)) mended.workers[i].devices = paces[paces.size() / 2] * mended.workers[i].batch;
  }
  mended.unevenness = 0;
  slow.options.push_back({"replace", 0, fmt::format("with {} as fast as the others", slow.subject),
                          with_balanced_shares(mended)});
}

std::optional<std::string> note_on_fast_workers(const Breakdown& breakdown, const JobOutline& job) {
  const Forecast forecast(breakdown, job.async);
  const Facts facts{breakdown, job, forecast.now()};
  const std::optional<Option> option = better_shares(facts);
  if (!option) return std::nullopt;
  const WorkerLoad& fastest = *std::ranges::min_element(breakdown.workers, {}, &WorkerLoad::own);
  return fmt::format("{} waits {} of the time for slower ones. The job could run at about {} {}.",
                     name_members("Worker", {fastest.rank}, job.workers),
                     format_percent(fastest.parts[kStraggler] / fastest.step),
                     facts.speed(forecast.rate(option->stages)), option->text);
}

}  // namespace paceline::verdict
