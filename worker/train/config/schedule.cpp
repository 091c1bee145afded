#include "worker/train/config/schedule.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace paceline {

int Schedule::drops(double epoch) const {
  return static_cast<int>(
      std::ranges::count_if(drop_epochs, [&](double drop) { return drop <= epoch; }));
}

double Schedule::rate(double begin, double end) const {
  const double warmup = end < warmup_epochs ? std::pow(end / warmup_epochs, warmup_power) : 1;
  const double done = std::min(begin / epochs, 1.0);
  double decay = 1;
  if (kind == Kind::kStep) decay = std::pow(factor, drops(begin));
  if (kind == Kind::kPolynomial) decay = std::pow(1 - done, power);
  if (kind == Kind::kCosine) decay = (1 + std::cos(std::numbers::pi * done)) / 2;
  return base * warmup * decay;
}

std::string Schedule::describe() const {
  std::string text = fmt::format("{:g}, ", base);
  if (kind == Kind::kStep && !drop_epochs.empty()) {
    text += fmt::format("times {:g} at epochs {:g}", factor, fmt::join(drop_epochs, ", "));
  } else if (kind == Kind::kPolynomial) {
    text += fmt::format("polynomial of power {:g} to 0 at epoch {:g}", power, epochs);
  } else if (kind == Kind::kCosine) {
    text += fmt::format("cosine to 0 at epoch {:g}", epochs);
  } else {
    text += "constant";
  }
  if (warmup_epochs == 0) return text + ", no warm-up";
  text += fmt::format(", warm-up over {:.4g} epochs", warmup_epochs);
  return warmup_power == 1 ? text : text + fmt::format(" with power {:g}", warmup_power);
}

}  // namespace paceline
