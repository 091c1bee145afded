#include "scheduler/job/grants/leases.h"

#include <utility>

namespace paceline {
namespace {

// Speeds that are closer than this to the fastest may differ only by chance.
constexpr double kSlow = 0.75;

}  // namespace

void Leases::start(std::uint64_t next, std::set<std::uint64_t> open) {
  next_ = next;
  free_ = std::move(open);
  free_.erase(free_.lower_bound(next), free_.end());
  held_.clear();
}

std::uint64_t Leases::unfinished_below(std::uint64_t limit) const {
  std::uint64_t count = (limit > next_ ? limit - next_ : 0) + free_.size();
  for (const auto& [worker, batches] : held_) count += batches.size();
  return count;
}

std::optional<std::uint64_t> Leases::take(int worker, std::uint64_t limit, const Speeds& speeds) {
  const std::uint64_t batch = free_.empty() ? next_ : *free_.begin();
  if (batch >= limit) return std::nullopt;
  std::set<std::uint64_t>& held = held_[worker];
  if (!held.empty() && speeds.own > 0 && speeds.own < kSlow * speeds.fastest) {
    const double share = static_cast<double>(unfinished_below(limit)) * speeds.own / speeds.total;
    if (static_cast<double>(held.size() + 1) > share) return std::nullopt;
  }
  if (free_.erase(batch) == 0) ++next_;
  held.insert(batch);
  return batch;
}

void Leases::finish(int worker, std::uint64_t batch) {
  if (const auto found = held_.find(worker); found != held_.end()) found->second.erase(batch);
}

void Leases::take_back(int worker) {
  if (auto node = held_.extract(worker)) free_.merge(node.mapped());
}

void Leases::settle(wire::Terms& terms) {
  while (!held_.empty()) take_back(held_.begin()->first);
  while (next_ > 0 && free_.erase(next_ - 1) > 0) --next_;
  terms.set_step(next_ - free_.size());
  terms.set_next_lease(next_);
  terms.mutable_open_leases()->Assign(free_.begin(), free_.end());
}

}  // namespace paceline
