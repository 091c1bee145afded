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
    if (finding.cause == kStraggler &&
        std::ranges::count(finding.remedies, "replace", &Remedy::change) > 0) {
      part += fmt::format("{}", fmt::join(finding.workers, ","));
    }
    parts.insert(part);
  }
  return fmt::format("{}", fmt::join(parts, " "));
}

}  // namespace

bool VerdictWatch::is_ripe(const JobAccounts& accounts) const {
  const double steps = accounts.window().steps();
  const double seconds = accounts.window().seconds();
  if (!accounts.window_is_whole()) return seconds >= 30;
  if (announced_.empty()) return (steps >= 15 && seconds >= 1.5) || seconds >= 15;
  return (steps >= 10 && seconds >= 5) || (steps >= 3 && seconds >= 30);
}

std::optional<Verdict> VerdictWatch::review(JobAccounts& accounts, const JobOutline& job) {
  // Each change makes the next wait longer, so that a job that swings does not fill its log.
  constexpr int kMostWindows = 24;
  if (!is_ripe(accounts)) return std::nullopt;
  std::optional<Verdict> verdict = judge(break_down(accounts.window(), job), job, previous_);
  accounts.begin_window();
  if (!verdict) return std::nullopt;
  const std::string gist = gist_of(*verdict);
  agreements_ = gist == std::exchange(candidate_, gist) ? agreements_ + 1 : 1;
  if (gist == announced_) return std::nullopt;
  if (agreements_ < std::min(2 * verdicts_, kMostWindows)) return std::nullopt;
  ++verdicts_;
  announced_ = gist;
  previous_.clear();
  for (const Finding& finding : verdict->findings) previous_.insert(finding.cause);
  return verdict;
}

}  // namespace paceline::verdict
