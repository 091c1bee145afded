#pragma once

// How the gradients of keys that live on a device get there.

#include <vector>

#include "worker/kvstore/staging/device_lanes.h"
#include "worker/kvstore/staging/key_call.h"

namespace paceline {

inline bool applies_gradient(const KeyCall& call) {
  return call.request.pushes() && call.request.has_values();
}

// Whether the key's home can read the gradient where it lies.
inline bool needs_no_sum(const KeyCall& call) {
  const TensorView& first = call.values.front();
  const Device* home = call.key->home;
  return call.values.size() == 1 &&
         (first.device == home || (on_host(first) && home->shares_host_memory()));
}

// As a server with one worker has it.
inline float gradient_factor(const KeyRequest& request) {
  return static_cast<float>((request.mean ? 1 : request.weight) * request.optimizer.rescale);
}

// Pushes that need a sum: those whose values adjoin and fit in one slice together, or one push of
// any size.
template <typename Call>
struct ResidentRun {
  Lane* lane = nullptr;
  std::vector<TensorView> values;
  std::vector<Call*> calls;
};

template <typename Call>
void add_to_runs(std::vector<ResidentRun<Call>>& runs, Lane& lane, Call& call) {
  if (runs.empty() || runs.back().lane != &lane ||
      runs.back().values.front().count + call.key->count > kSliceElements ||
      !extend(runs.back().values, call.values)) {
    runs.push_back({&lane, call.values});
  }
  runs.back().calls.push_back(&call);
}

}  // namespace paceline
