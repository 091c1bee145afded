#pragma once

#include <optional>
#include <set>
#include <string>

#include "proto/control.pb.h"

namespace paceline {

// Holds workers until all have arrived, and makes sure that they came for the same thing.
class Barrier {
 public:
  // For the ranks below `workers`.
  explicit Barrier(int workers);

  // Returns the message of the lowest rank once the last worker is in. Throws Error, naming the
  // difference, if this worker's keys or settings are not those of the others.
  std::optional<wire::Barrier> arrive(int worker, const std::string& host,
                                      const wire::Barrier& message);

  void add(int worker) { awaited_.insert(worker); }
  // Returns the same as `arrive`, if the others waited only for this worker.
  std::optional<wire::Barrier> remove(int worker);

  bool open() const { return !arrived_.empty(); }
  bool holds(int worker) const { return arrived_.contains(worker); }

 private:
  std::optional<wire::Barrier> end_if_complete();

  std::set<int> awaited_;
  std::set<int> arrived_;
  std::string reference_worker_;  // its rank and host
  wire::Barrier reference_;
};

// Whether workers come to it to describe their run or to initialise keys, and not only to meet.
inline bool has_content(const wire::Barrier& barrier) {
  return barrier.has_description() || barrier.has_declaration() || barrier.initialised();
}

// The first point in which two workers came for different things, such as "has lr: 0.1".
struct Disagreement {
  std::string first;
  std::string second;
};
std::optional<Disagreement> compare(const wire::Barrier& first, const wire::Barrier& second);

}  // namespace paceline
