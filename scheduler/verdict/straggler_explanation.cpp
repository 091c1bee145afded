#include <fmt/core.h>

#include <algorithm>

#include "scheduler/verdict/explanation.h"
#include "scheduler/verdict/share_advice.h"

namespace paceline::verdict {
namespace {

// The change after which nobody waits for a slow worker.
Option stop_waiting(const Facts& facts) {
  Option option{"async", 0, "with " + facts.phrase("async"), facts.before};
  if (facts.job.takes_local_steps()) {
    option.change = "min-workers";
    option.text = fmt::format("with {}, under which each takes local steps at its own pace",
                              facts.phrase("min-workers"));
  } else if (facts.job.balanced) {
    option.text += ", in place of balancing";
  }
  option.stages.async = true;
  option.stages.unevenness = 0;
  return option;
}

// No worker is slow throughout, but in every step somebody is.
Explanation explain_turns(const Facts& facts) {
  const Breakdown& breakdown = facts.breakdown;
  const WorkerLoad& slowest = *std::ranges::max_element(breakdown.workers, {}, &WorkerLoad::own);
  Explanation result{.subject = "whichever worker is slowest"};
  result.finding.workers = {slowest.rank};
  const std::string who = name_members("worker", {slowest.rank}, facts.job.workers);
  const std::string wait = format_time(slowest.parts[kStraggler]);
  result.finding.evidence = fmt::format(
      "The workers take turns at that: even {}, the slowest on average, waits {} a step for "
      "others. Do they share cores or devices with other work?",
      who, wait);
  Option option = stop_waiting(facts);
  if (facts.job.local_steps.leased()) {
    result.subject = "other workers";
    result.finding.evidence = fmt::format(
        "Even {} waits {} a step, where all meet: after an epoch, at a checkpoint, and when a "
        "worker comes or goes.",
        who, wait);
    option.change = "meetings";
    option.text = "with longer epochs and fewer checkpoints";
  } else if (facts.job.async) {
    result.subject = "other workers";
    result.finding.evidence = fmt::format("Even {} waits {} a step, at barriers or for {}.", who,
                                          wait, facts.phrase("staleness"));
    option.change = "staleness";
    option.text = "with neither that bound nor barriers";
  }
  result.options.push_back(std::move(option));
  return result;
}

}  // namespace

std::string describe_slow_worker(const WorkerLoad& worker, const Breakdown& breakdown,
                                 const JobOutline& job) {
  return fmt::format("{} computes for {} a step, and a typical worker for {}.",
                     name_members("Worker", {worker.rank}, job.workers),
                     format_time(worker.compute()), format_time(breakdown.typical_compute()));
}

Explanation explain_straggler(const Facts& facts) {
  const Breakdown& breakdown = facts.breakdown;
  const double typical = breakdown.typical_compute();
  const WorkerLoad& worst = *std::ranges::max_element(breakdown.workers, {}, &WorkerLoad::compute);
  const double excess = worst.compute() - typical;
  if (excess <= worst.parts[kStraggler] && worst.compute() < kTooSlow * typical) {
    return explain_turns(facts);
  }

  Explanation result;
  Stages mended = facts.before;
  Stages without = facts.before;
  without.workers.clear();
  for (std::size_t i = 0; i < breakdown.workers.size(); ++i) {
    const double own_excess = breakdown.workers[i].compute() - typical;
    if (own_excess < std::min(excess / 2, (kTooSlow - 1) * typical)) {
      without.workers.push_back(facts.before.workers[i]);
      continue;
    }
    result.finding.workers.push_back(breakdown.workers[i].rank);
    mended.workers[i].devices -= own_excess;
  }
  const std::string names = name_members("worker", result.finding.workers, facts.job.workers);
  result.subject = names;
  result.finding.evidence = describe_slow_worker(worst, breakdown, facts.job);
  if (facts.job.balanced) {
    explain_balanced_straggler(facts, result);
    return result;
  }
  if (std::optional<Option> shares = better_shares(facts)) result.options.push_back(*shares);
  mended.unevenness = 0;
  result.options.push_back(
      {"replace", 0, fmt::format("with {} as fast as the others", names), mended});
  if (facts.job.async) return result;

  result.options.push_back(stop_waiting(facts));
  if (typical * static_cast<double>(breakdown.workers.size()) <
      0.9 * worst.compute() * static_cast<double>(without.workers.size())) {
    result.options.push_back({"drop", static_cast<double>(without.workers.size()),
                              fmt::format("without {}", names), without});
  }
  return result;
}

}  // namespace paceline::verdict
