#include "worker/train/config/rate_choice.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "common/base/error.h"
#include "common/program/command_line.h"

namespace paceline {
namespace {

// Published recipes give their rate for this batch. Larger ones scale it, and need a warm-up.
constexpr double kReferenceBatch = 256;
constexpr float kReferenceMomentum = 0.9F;
constexpr double kWarmupEpochs = 5;

// Even with compensation, late gradients are stable only up to about a quarter of the rate that a
// sync step bears. Those of mlp and convnet were found on Fashion-MNIST. The large networks' are a
// quarter of the rate for a batch of 8192, where published recipes end.
double highest_async_rate(const std::string& network) {
  if (is_small_network(network)) return network == "mlp" ? 0.1 : 0.03;
  return network.starts_with("resnet") ? 0.8 : 0.08;
}

double sync_rate(const RateBasis& basis) {
  const double scale = basis.samples_at_once() / kReferenceBatch;
  if (is_small_network(basis.network)) return std::min(0.1 * scale, 0.2);
  // The others have no batch norm, and diverge at a ResNet's rate.
  return (basis.network.starts_with("resnet") ? 0.1 : 0.01) * scale;
}

double rate_of_one_update(const RateBasis& basis) {
  if (basis.concurrent == 1) return sync_rate(basis);
  return std::min(sync_rate(basis), highest_async_rate(basis.network)) / basis.concurrent;
}

double usual_rate(const Flags& flags, const RateBasis& basis) {
  if (flags.optimizer.starts_with("adam")) return 1e-3 / std::sqrt(basis.concurrent);
  // Half of what the usual momentum would have added.
  const double makeup = basis.two_bit && flags.momentum.value_or(0) == 0 ? 5 : 1;
  return makeup * rate_of_one_update(basis);
}

// The schedule that --lr-step-epochs and --lr-factor stand for in MXNet, or "".
std::string implied_kind(const Flags& flags) {
  if (flags.lr_factor > 1.0) {
    fail<UsageError>(
        "--lr-factor {0:g} would raise the rate, since it multiplies it. To divide by {0:g}, pass "
        "--lr-factor {1:g}; for a constant rate, --lr-schedule constant.",
        *flags.lr_factor, 1 / *flags.lr_factor);
  }
  if (flags.lr_factor && flags.lr_step_epochs.starts_with("pow")) {
    fail<UsageError>("--lr-factor has no effect on the polynomial of --lr-step-epochs {}",
                     flags.lr_step_epochs);
  }
  const bool no_steps = flags.given.contains("--lr-step-epochs") && flags.lr_step_epochs.empty();
  if (flags.lr_factor == 1.0 || (no_steps && flags.lr_schedule.empty())) return "constant";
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

bool is_small_network(const std::string& network) {
  return network == "mlp" || network == "lenet" || network == "convnet";
}

// A residual delays large gradients, and momentum on top of that delay diverges.
float usual_momentum(const RateBasis& basis) { return basis.two_bit ? 0 : kReferenceMomentum; }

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

std::optional<std::string> compression_warning(const Flags& flags) {
  const bool inert = flags.optimizer.starts_with("adam") || flags.momentum.value_or(0) > 0.5F;
  if (!flags.two_bit || !inert) return std::nullopt;
  return "--gc-type 2bit delays large gradients, and momentum or Adam on top of that can learn "
         "badly. The default, sgd with --mom 0, is safer.";
}

std::optional<std::string> rate_warning(const Flags& flags, const RateBasis& basis) {
  // Adam's rate hardly follows the batch, and fine-tuning takes small rates on purpose.
  if (flags.lr.value_or(0) == 0 || flags.optimizer.starts_with("adam") ||
      !flags.init_from.empty()) {
    return std::nullopt;
  }
  const double usual = usual_rate(flags, basis);
  const double ratio = *flags.lr / usual;
  const bool async = basis.concurrent > 1;
  const bool low = static_cast<double>(basis.batch) >= 2 * kReferenceBatch && ratio < 0.501;
  if (!low && ratio < (async ? 2.99 : 7.99)) return std::nullopt;
  const std::string size =
      basis.local_workers > 0 ? fmt::format("local steps with batches of {}", basis.batch)
      : async ? fmt::format("{} async workers with batches of {}", basis.concurrent, basis.batch)
              : fmt::format("a global batch of {}", basis.batch);
  return fmt::format(
      "--lr {:g} looks unscaled for {}. It is used as given; for {}, about {:.3g} is usual there.",
      *flags.lr, size, basis.network, usual);
}

}  // namespace paceline
