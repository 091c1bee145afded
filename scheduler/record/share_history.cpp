#include "scheduler/record/share_history.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/json.h"
#include "common/base/units.h"

namespace paceline {

ShareHistory::Change ShareHistory::add(const wire::InputReport& report) {
  const std::map<int, std::uint64_t> before = std::exchange(shares_, {});
  capped_.clear();
  bool is_large = false;
  for (const wire::WorkerShare& share : report.shares()) {
    const auto rank = static_cast<int>(share.rank());
    shares_[rank] = share.samples();
    if (share.capped()) capped_.insert(rank);
    const std::uint64_t old = before.contains(rank) ? before.at(rank) : share.samples();
    const std::uint64_t least = std::min(old, share.samples());
    is_large = is_large || std::max(old, share.samples()) - least > least / 10;
  }
  if (shares_ == before) return Change::kNone;
  from_step_ = report.shares_from();
  const auto is_like_first = [&](const auto& one) { return one.second == shares_.begin()->second; };
  if (before.empty() && std::ranges::all_of(shares_, is_like_first)) return Change::kNone;
  ++changes_;
  return is_large ? Change::kLarge : Change::kSlight;
}

std::string ShareHistory::log_line() const {
  constexpr std::size_t kMostListed = 16;
  std::vector<std::string> counts;
  for (const auto& [rank, samples] : shares_) counts.push_back(std::to_string(samples));
  if (counts.size() <= kMostListed) {
    return fmt::format("Shares from step {}: {} samples", from_step_, format_list(counts));
  }
  const auto [least, most] =
      std::ranges::minmax_element(shares_, {}, [](const auto& one) { return one.second; });
  return fmt::format("Shares from step {}: from {} samples on worker {} to {} on worker {}",
                     from_step_, least->second, least->first, most->second, most->first);
}

Json ShareHistory::to_json() const {
  if (shares_.empty()) return {};
  Json workers = Json::array();
  for (const auto& [rank, samples] : shares_) {
    workers.push_back({{"rank", rank}, {"samples", samples}, {"capped", capped_.contains(rank)}});
  }
  return {{"from_step", from_step_}, {"changes", changes_}, {"workers", workers}};
}

}  // namespace paceline
