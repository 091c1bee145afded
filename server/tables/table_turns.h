#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "common/protocol/row_pieces.h"
#include "proto/replication.pb.h"
#include "server/worker_table.h"

namespace paceline {

struct WorkerChange {
  std::uint32_t rank = 0;
  WholeChange change;
};

// The workers' changes to one table, from their first piece until they have taken effect, and the
// order in which to serve them. A worker has one at a time. It does no arithmetic.
class TableTurns {
 public:
  std::optional<WholeChange> assemble(std::uint32_t rank, const wire::RowChange& piece,
                                      std::span<const Payload>& frames) {
    return workers_[rank].assembly.add(piece, frames);
  }

  // Returns false for the worker's last change, which it repeats after a failover if the answer was
  // lost. Throws Error for one that is out of turn.
  bool add(WorkerChange change);

  // A write, or an async push, or else a whole round in rank order. A round needs `members` pushes;
  // zero stands for async mode.
  bool has_turn(int members) const;
  std::vector<WorkerChange> take_turn(int members);

  // Those counts, of that generation, have taken effect. Returns the workers that wait to hear it.
  std::vector<std::uint32_t> adopt(const wire::PushCounts& counts, std::uint64_t generation,
                                   const WorkerTable& workers);
  wire::PushCounts counts() const;
  // The number of the worker's last change that has taken effect, and of the last that has come.
  std::uint64_t applied(std::uint32_t rank) const;
  std::uint64_t received(std::uint32_t rank) const;

  void drop(std::uint32_t rank);
  void forget_requests();

  // The number of a push that waits for others, as its worker counts.
  std::optional<std::uint64_t> find_open() const;
  std::size_t pending() const { return waiting_.size(); }

 private:
  struct Worker {
    ChangeAssembly assembly;
    std::uint64_t applied = 0;
    bool waits = false;  // for the next one to take effect
  };

  std::vector<WorkerChange>::const_iterator find_lone(int members) const;

  std::map<std::uint32_t, Worker> workers_;  // by rank
  std::vector<WorkerChange> waiting_;        // in the order of arrival
};

}  // namespace paceline
