#include "worker/kvstore/local/local_options.h"

#include <algorithm>
#include <cmath>

#include "common/base/error.h"
#include "common/link/local_period.h"

namespace paceline {
namespace {

// A momentum that outlasts the period resonates with the outer one, and training diverges. Less
// than the usual momentum is given no credit, since we do not see every optimizer's.
float stable_outer_momentum(const LocalOptions& options) {
  const double forgotten = std::min(1.0 - options.inner_momentum, 0.1);  // in a step
  const double memories = static_cast<double>(options.period) * forgotten;
  return static_cast<float>(std::round(100 * std::clamp((memories - 0.7) / 1.6, 0.0, 0.8)) / 100);
}

}  // namespace

LocalOptions completed(LocalOptions options) {
  constexpr std::uint64_t kLongestPeriod = 1'000'000;
  const std::uint64_t period = options.period;
  if (period == 0 || period > kLongestPeriod)
    fail<UsageError>("local steps need a period of 1 to {} steps, not {}", kLongestPeriod, period);
  if (options.wire_type == Coding::kTwoBit)
    fail<UsageError>("local steps cannot use 2bit compression. Choose the wire type int4.");
  if (!std::isfinite(options.outer_rate) || options.outer_rate <= 0)
    fail<UsageError>("the outer rate must be a positive number, not {}", options.outer_rate);
  const auto require_share = [](const char* what, float share) {
    if (std::isnan(share) || share < 0 || share >= 1)
      fail<UsageError>("{} must be at least 0 and below 1, not {}", what, share);
  };
  options.outer_momentum = options.outer_momentum.value_or(stable_outer_momentum(options));
  require_share("the outer momentum", *options.outer_momentum);
  require_share("the own weights' share of a merge", options.own_share.value_or(0));

  const std::uint64_t fragments = options.fragments.value_or(usual_fragments(period));
  if (fragments == 0 || fragments > period) {
    fail<UsageError>("local steps with a period of {} can have 1 to {} fragments, not {}", period,
                     period, fragments);
  }
  const std::uint64_t delay = options.delay.value_or(usual_delay(period, fragments));
  if (delay > period) {
    fail<UsageError>("local steps with a period of {} can have a delay of 0 to {} steps, not {}",
                     period, period, delay);
  }
  const bool plain =
      options.fragments == 1 && options.delay == 0 && options.wire_type == Coding::kFloat32;
  options.warms_up = options.warms_up.value_or(!plain);
  options.fragments = fragments;
  options.delay = delay;
  return options;
}

std::string describe(const LocalOptions& options) {
  return fmt::format(
      "{} every {} local steps (fragments {}, delay {}, outer rate {}, momentum {}{}{})",
      name_of(options.wire_type), options.period, options.fragments.value(), options.delay.value(),
      options.outer_rate, options.outer_momentum.value(),
      options.warms_up.value() ? " after a warm-up" : "",
      options.own_share ? fmt::format(", own share {}", *options.own_share) : "");
}

}  // namespace paceline
