#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "scheduler/verdict/explanation.h"

namespace paceline::verdict {

Explanation explain_checkpoints(const Facts& facts) {
  // The advice aims at this share of the computing.
  constexpr double kBearable = 0.02;
  constexpr double kLargestFactor = 1000;
  const auto held_up = [](const WorkerLoad& worker) { return worker.parts[kCheckpoint]; };
  const WorkerLoad& worst = *std::ranges::max_element(facts.breakdown.workers, {}, held_up);
  Explanation result{.subject = "checkpoints"};
  result.finding.workers = {worst.rank};
  result.finding.evidence = fmt::format(
      "{} loses {} a step on average, to copy its state or to wait until the scheduler has the "
      "checkpoint before; computing takes {}.",
      name_members("Worker", {worst.rank}, facts.job.workers), format_time(held_up(worst)),
      format_time(worst.devices()));
  const double factor = std::clamp(
      std::ceil(held_up(worst) / std::max(kBearable * worst.devices(), 1e-9)), 2.0, kLargestFactor);
  Option option{"checkpoint-steps", factor,
                fmt::format("with `--checkpoint-steps` {:g} times as large", factor), facts.before};
  option.stages.checkpoints /= factor;
  result.options.push_back(std::move(option));
  return result;
}

}  // namespace paceline::verdict
