#include "server/worker_table.h"

#include <algorithm>

#include "common/base/error.h"

namespace paceline {

Seats::Seats(std::uint32_t workers, std::uint64_t generation) : seats_(workers) {
  for (std::optional<WorkerSeat>& seat : seats_) seat = WorkerSeat{.since = generation};
  recount();
}

WorkerSeat* Seats::find(std::uint32_t rank) {
  return rank < seats_.size() && seats_[rank] ? &*seats_[rank] : nullptr;
}

WorkerSeat& Seats::of_sender(std::uint32_t rank, std::uint64_t generation) {
  if (rank >= seats_.size()) fail<StrayMessage>("it belongs to another job");
  if (!seats_[rank] || generation < seats_[rank]->since) {
    fail<StrayMessage>("worker {} of generation {} is no longer a member", rank, generation);
  }
  return *seats_[rank];
}

void Seats::set(std::uint32_t rank, std::uint64_t since, bool guest) {
  if (rank >= seats_.size()) seats_.resize(std::size_t{rank} + 1);
  if (!seats_[rank]) seats_[rank] = WorkerSeat{.since = since};
  seats_[rank]->guest = guest;
  recount();
}

void Seats::mark_left(std::uint32_t rank) {
  if (WorkerSeat* seat = find(rank)) seat->left = true;
  recount();
}

void Seats::remove(std::uint32_t rank) {
  seats_[rank].reset();
  recount();
}

void Seats::recount() {
  members_ = active_ = 0;
  departed_.reset();
  for (std::uint32_t rank = 0; rank < seats_.size(); ++rank) {
    if (!seats_[rank] || seats_[rank]->guest) continue;
    ++members_;
    if (seats_[rank]->left) {
      departed_ = rank;
    } else {
      ++active_;
    }
  }
  active_ = std::max(active_, 1);
}

}  // namespace paceline
