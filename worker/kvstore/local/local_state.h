#pragma once

// What one worker adds to a checkpoint when all take the same steps. docs/reference/
// local-steps-design.md has the format.

#include <cstdint>
#include <string>

#include "worker/kvstore/local/own_weights.h"

namespace paceline {

class KVStore;
class OuterCalls;

struct LocalState {
  std::string name;
  std::uint64_t signature = 0;  // of the tensors, the options and the number of workers

  // All rounds have been answered.
  void write(KVStore& store, OuterCalls& calls, OwnWeights& own) const;
  // No step has been taken. Returns false if the checkpoint has no state of this signature.
  bool read(KVStore& store, OuterCalls& calls, OwnWeights& own) const;
};

}  // namespace paceline
