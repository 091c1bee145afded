#include "server/tables/table_turns.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "common/base/error.h"
#include "server/log_entry.h"

namespace paceline {

bool TableTurns::add(WorkerChange change) {
  Worker& worker = workers_[change.rank];
  const std::uint64_t number = change.change.terms.number();
  if (!worker.waits && number > 0 && number == worker.applied) return false;
  if (worker.waits || number != worker.applied + 1) fail("its change is out of turn");
  worker.waits = true;
  waiting_.push_back(std::move(change));
  return true;
}

std::vector<WorkerChange>::const_iterator TableTurns::find_lone(int members) const {
  return std::ranges::find_if(waiting_, [&](const WorkerChange& each) {
    return members == 0 || each.change.terms.has_write();
  });
}

bool TableTurns::has_turn(int members) const {
  return find_lone(members) != waiting_.end() || (members > 0 && std::ssize(waiting_) >= members);
}

std::vector<WorkerChange> TableTurns::take_turn(int members) {
  const auto lone = waiting_.begin() + (find_lone(members) - waiting_.cbegin());
  if (lone == waiting_.end()) {
    std::ranges::sort(waiting_, {}, &WorkerChange::rank);
    return std::exchange(waiting_, {});
  }
  std::vector<WorkerChange> turn;
  turn.push_back(std::move(*lone));
  waiting_.erase(lone);
  return turn;
}

std::vector<std::uint32_t> TableTurns::adopt(const wire::PushCounts& counts,
                                             std::uint64_t generation, const WorkerTable& workers) {
  if (counts.pushes_size() != counts.workers_size()) fail("a primary sent malformed counts");
  std::vector<std::uint32_t> waiting;
  for (int i = 0; i < counts.workers_size(); ++i) {
    const std::uint32_t rank = counts.workers(i);
    if (!workers.was_there(rank, generation)) continue;
    workers_[rank].applied = counts.pushes(i);
    if (std::exchange(workers_[rank].waits, false)) waiting.push_back(rank);
  }
  return waiting;
}

wire::PushCounts TableTurns::counts() const {
  wire::PushCounts counts;
  for (const auto& [rank, worker] : workers_) add_count(counts, rank, worker.applied);
  return counts;
}

std::uint64_t TableTurns::applied(std::uint32_t rank) const {
  const auto worker = workers_.find(rank);
  return worker == workers_.end() ? 0 : worker->second.applied;
}

std::uint64_t TableTurns::received(std::uint32_t rank) const {
  const auto worker = workers_.find(rank);
  return worker == workers_.end() ? 0 : worker->second.applied + (worker->second.waits ? 1 : 0);
}

void TableTurns::drop(std::uint32_t rank) {
  workers_.erase(rank);
  std::erase_if(waiting_, [&](const WorkerChange& each) { return each.rank == rank; });
}

void TableTurns::forget_requests() {
  waiting_.clear();
  for (auto& [rank, worker] : workers_) worker = {.applied = worker.applied};
}

std::optional<std::uint64_t> TableTurns::find_open() const {
  for (const WorkerChange& each : waiting_) {
    if (each.change.terms.has_push()) return each.change.terms.number();
  }
  return std::nullopt;
}

}  // namespace paceline
