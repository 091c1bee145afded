#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "proto/control.pb.h"

namespace paceline {

// Which batches of an async job are free, held by a worker, or finished.
class Leases {
 public:
  // A worker's speed, and that of the job, in any one unit. Zero: unknown.
  struct Speeds {
    double own = 0;
    double fastest = 0;
    double total = 0;
  };

  // Forgets all. The batches to do are then `open`, and those from `next` on.
  void start(std::uint64_t next, std::set<std::uint64_t> open = {});

  // A number that counts as finished at once.
  std::uint64_t take_untracked() { return next_++; }

  // The lowest free batch below `limit`. A slow worker that has some gets none that would keep the
  // others waiting at the limit.
  std::optional<std::uint64_t> take(int worker, std::uint64_t limit, const Speeds& speeds);

  // Does nothing unless the worker holds the batch.
  void finish(int worker, std::uint64_t batch);

  void take_back(int worker);

  bool holds(int worker) const { return held_.contains(worker) && !held_.at(worker).empty(); }

  // Takes back every batch, and puts what is left to do into `terms`.
  void settle(wire::Terms& terms);

 private:
  std::uint64_t unfinished_below(std::uint64_t limit) const;

  std::uint64_t next_ = 0;
  std::set<std::uint64_t> free_;  // below next_
  std::map<int, std::set<std::uint64_t>> held_;
};

}  // namespace paceline
