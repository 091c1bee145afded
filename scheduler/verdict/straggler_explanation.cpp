#include <fmt/core.h>

#include <algorithm>

#include "scheduler/verdict/explanation.h"

namespace paceline::verdict {
namespace {

// No worker is slow throughout, but in every step somebody is.
Explanation explain_turns(const Facts& facts) {
  const Breakdown& breakdown = facts.breakdown;
  const WorkerLoad& slowest = *std::ranges::max_element(breakdown.workers, {}, &WorkerLoad::own);
  Explanation result{.subject = "whichever worker is slowest"};
  result.finding.workers = {slowest.rank};
  result.finding.evidence = fmt::format(
      "The workers take turns at that: even {}, the slowest on average, waits {} a step for "
      "others. Do they share cores or devices with other work?",
      name_members("worker", {slowest.rank}, facts.job.workers),
      format_time(slowest.parts[Bottleneck::kStraggler]));
  if (facts.job.async) {
    result.subject = "other workers";
    result.finding.evidence =
        fmt::format("Even {} waits {} a step, at barriers or for {}.",
                    name_members("worker", {slowest.rank}, facts.job.workers),
                    format_time(slowest.parts[Bottleneck::kStraggler]), facts.phrase("staleness"));
  }
  Option option{
      facts.job.async ? "staleness" : "async", 0,
      facts.job.async ? "with neither that bound nor barriers" : "with " + facts.phrase("async"),
      facts.before};
  option.stages.async = true;
  option.stages.unevenness = 0;
  result.options.push_back(std::move(option));
  return result;
}

}  // namespace

Explanation explain_straggler(const Facts& facts) {
  const Breakdown& breakdown = facts.breakdown;
  const double typical = breakdown.typical_compute();
  const auto compute = [](const WorkerLoad& worker) { return worker.parts[Bottleneck::kCompute]; };
  const WorkerLoad& worst = *std::ranges::max_element(breakdown.workers, {}, compute);
  const double excess = compute(worst) - typical;
  if (excess <= worst.parts[Bottleneck::kStraggler] && compute(worst) < kTooSlow * typical) {
    return explain_turns(facts);
  }

  Explanation result;
  Stages mended = facts.before;
  Stages without = facts.before;
  without.workers.clear();
  for (std::size_t i = 0; i < breakdown.workers.size(); ++i) {
    const double own_excess = compute(breakdown.workers[i]) - typical;
    if (own_excess < std::min(excess / 2, (kTooSlow - 1) * typical)) {
      without.workers.push_back(facts.before.workers[i]);
      continue;
    }
    result.finding.workers.push_back(breakdown.workers[i].rank);
    mended.workers[i].devices -= own_excess;
  }
  const std::string names = name_members("worker", result.finding.workers, facts.job.workers);
  result.subject = names;
  result.finding.evidence = fmt::format("{} computes for {} a step, and a typical worker for {}.",
                                        name_members("Worker", {worst.rank}, facts.job.workers),
                                        format_time(compute(worst)), format_time(typical));
  mended.unevenness = 0;
  result.options.push_back(
      {"replace", 0, fmt::format("with {} as fast as the others", names), mended});
  if (facts.job.async) return result;

  Stages async = facts.before;
  async.async = true;
  async.unevenness = 0;
  result.options.push_back({"async", 0, "with " + facts.phrase("async"), async});
  if (typical * static_cast<double>(breakdown.workers.size()) <
      0.9 * compute(worst) * static_cast<double>(without.workers.size())) {
    result.options.push_back({"drop", static_cast<double>(without.workers.size()),
                              fmt::format("without {}", names), without});
  }
  return result;
}

}  // namespace paceline::verdict
