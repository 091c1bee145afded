#include "worker/train/input/input_reporter.h"

#include <fmt/core.h>

namespace paceline {

void InputReporter::progress(std::string_view activity, double fraction) {
  const Time now = Clock::now();
  if (now < next_progress_ && !activity.empty()) return;
  next_progress_ = now + Seconds(0.05);
  store_->report(InputReport{.activity = std::string(activity), .fraction = fraction});
}

void InputReporter::warn(const std::string& text) {
  if (store_->rank() == 0) store_->report(InputReport{.warnings = {text}});
}

void InputReporter::skip(std::span<const DamagedSample> damage) {
  for (const auto& [location, reason, samples] : damage) {
    if (!reported_.insert(location).second) continue;
    store_->report(InputReport{
        .skipped = {{location, reason, samples}},
        .most_skipped = most_skipped_,
        .limit_text =
            fmt::format("--max-bad-samples is {}. `paceline pack --check DATA` lists them all.",
                        most_skipped_)});
  }
}

}  // namespace paceline
