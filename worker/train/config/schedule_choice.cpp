#include "worker/train/config/schedule_choice.h"

#include <algorithm>
#include <cmath>

#include "common/base/error.h"
#include "common/program/command_line.h"

namespace paceline {
namespace {

constexpr double kWarmupEpochs = 5;

// The schedule that --lr-step-epochs and --lr-factor stand for in MXNet, or "".
std::string implied_kind(const Flags& flags) {
  if (flags.lr_factor >= 1.0) return "constant";
  if (flags.lr_step_epochs.starts_with("pow")) return "poly";
  return !flags.lr_step_epochs.empty() || flags.lr_factor ? "step" : "";
}

std::vector<double> drop_epochs(const Flags& flags, double epochs) {
  std::vector<double> drops;
  for (const std::string& word : split_list(flags.lr_step_epochs)) {
    drops.push_back(parse_number("--lr-step-epochs", word, false, {0, 1e9}));
  }
  if (!drops.empty()) return drops;
  for (const double of_ninety : {30, 60, 80}) drops.push_back(epochs * of_ninety / 90);
  return drops;
}

double polynomial_power(const std::string& text) {
  if (text.empty()) return 2;
  const std::size_t digits = std::min(text.find_first_not_of("- ", 3), text.size());
  return parse_number("the power in --lr-step-epochs", text.substr(digits), false, {0, 100});
}

}  // namespace

Schedule choose_schedule(const Flags& flags, const RateBasis& basis, const StepPlan& plan) {
  const std::string implied = implied_kind(flags);
  if (!implied.empty() && !flags.lr_schedule.empty() && implied != flags.lr_schedule) {
    fail<UsageError>("--lr-schedule is {}, but --lr-step-epochs and --lr-factor ask for {}",
                     flags.lr_schedule, implied);
  }
  const std::string& kind = implied.empty() ? flags.lr_schedule : implied;
  Schedule schedule{.base = flags.lr.value_or(usual_rate(flags, basis)),
                    .epochs = static_cast<double>(std::max<std::uint64_t>(plan.end_epoch, 1))};
  if (kind == "step") {
    schedule.kind = Schedule::Kind::kStep;
    schedule.drop_epochs = drop_epochs(flags, schedule.epochs);
    schedule.factor = flags.lr_factor.value_or(0.1);
  } else if (kind == "poly") {
    schedule.kind = Schedule::Kind::kPolynomial;
    schedule.power = polynomial_power(flags.lr_step_epochs);
  } else if (kind != "constant") {
    schedule.kind = Schedule::Kind::kCosine;
  }
  // Given epochs are the run, so that a trial or a part of it cut by --max-steps gets its rates.
  const double run = flags.num_epochs ? schedule.epochs
                                      : static_cast<double>(plan.steps()) /
                                            static_cast<double>(plan.steps_per_epoch());
  const bool large = basis.samples_at_once() > kReferenceBatch;
  schedule.warmup_epochs =
      flags.warmup_epochs.value_or(large ? std::min(kWarmupEpochs, run / 10) : 0);
  if (flags.warmup_strategy == "power2") schedule.warmup_power = 2;
  if (flags.warmup_strategy == "sqrt") schedule.warmup_power = 0.5;
  return schedule;
}

std::optional<std::string> factor_warning(const Flags& flags) {
  if (!flags.lr_factor || flags.lr_step_epochs.empty()) return std::nullopt;
  if (flags.lr_factor >= 1.0)
    return "--lr-factor of 1 or more turns --lr-step-epochs off, as in MXNet.";
  if (implied_kind(flags) == "poly") return "--lr-factor has no effect on a polynomial schedule.";
  return std::nullopt;
}

}  // namespace paceline
