#include "scheduler/verdict/watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace paceline::verdict {
namespace {

// Figures differ from one window to the next, and so does the order of two equal causes.
std::string gist_of(const Verdict& verdict) {
  std::set<std::string> parts;
  for (const Finding& finding : verdict.findings) {
    std::string part = name_of(finding.cause);
    if (finding.cause == Cause::kStraggler && finding.remedies.front().change == "replace") {
      part += fmt::format("{}", fmt::join(finding.workers, ","));
    }
    parts.insert(part);
  }
  return fmt::format("{}", fmt::join(parts, " "));
}

}  // namespace

bool VerdictWatch::is_ripe(const Ledger& ledger) const {
  const double steps = ledger.window().steps();
  const double seconds = ledger.window().seconds();
  if (!ledger.window_is_whole()) return seconds >= 30;
  if (announced_.empty()) return (steps >= 15 && seconds >= 1.5) || seconds >= 15;
  return (steps >= 10 && seconds >= 5) || (steps >= 3 && seconds >= 30);
}

std::optional<Verdict> VerdictWatch::review(Ledger& ledger, const JobOutline& job) {
  // Each change makes the next wait longer, so that a job that swings does not fill its log.
  constexpr int kMostWindows = 24;
  if (!is_ripe(ledger)) return std::nullopt;
  std::optional<Verdict> verdict = judge(break_down(ledger.window(), job), job, standing_);
  ledger.begin_window();
  if (!verdict) return std::nullopt;
  const std::string gist = gist_of(*verdict);
  challenges_ = gist == std::exchange(challenger_, gist) ? challenges_ + 1 : 1;
  if (gist == announced_) return std::nullopt;
  if (challenges_ < std::min(2 * verdicts_, kMostWindows)) return std::nullopt;
  ++verdicts_;
  announced_ = gist;
  standing_.clear();
  for (const Finding& finding : verdict->findings) standing_.insert(finding.cause);
  return verdict;
}

}  // namespace paceline::verdict
