#include "server/worker_table.h"

#include <algorithm>

#include "common/base/error.h"

namespace paceline {

WorkerTable::WorkerTable(std::uint32_t workers, std::uint64_t generation) : workers_(workers) {
  for (std::optional<WorkerState>& worker : workers_) worker = WorkerState{.since = generation};
  recount();
}

WorkerState* WorkerTable::find(std::uint32_t rank) {
  return rank < workers_.size() && workers_[rank] ? &*workers_[rank] : nullptr;
}

WorkerState& WorkerTable::of_sender(std::uint32_t rank, std::uint64_t generation) {
  if (rank >= workers_.size()) fail<StrayMessage>("it belongs to another job");
  if (!workers_[rank] || generation < workers_[rank]->since) {
    fail<StrayMessage>("worker {} of generation {} is no longer a member", rank, generation);
  }
  return *workers_[rank];
}

void WorkerTable::set(std::uint32_t rank, std::uint64_t since, bool joining) {
  if (rank >= workers_.size()) workers_.resize(std::size_t{rank} + 1);
  if (!workers_[rank]) workers_[rank] = WorkerState{.since = since};
  workers_[rank]->joining = joining;
  recount();
}

void WorkerTable::mark_left(std::uint32_t rank) {
  if (WorkerState* worker = find(rank)) worker->left = true;
  recount();
}

void WorkerTable::remove(std::uint32_t rank) {
  workers_[rank].reset();
  recount();
}

void WorkerTable::recount() {
  members_ = active_ = 0;
  departed_.reset();
  for (std::uint32_t rank = 0; rank < workers_.size(); ++rank) {
    if (!workers_[rank] || workers_[rank]->joining) continue;
    ++members_;
    if (workers_[rank]->left) {
      departed_ = rank;
    } else {
      ++active_;
    }
  }
  active_ = std::max(active_, 1);
}

}  // namespace paceline
