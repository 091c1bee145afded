#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/tensor/codec.h"
#include "common/tensor/tensor_layout.h"

namespace paceline {

struct LocalTensor {
  std::string name;     // of its key
  TensorLayout layout;  // as in KeyInit, but the shape is needed
  // Such as batch norm's running statistics: they travel in float32, and the shared values are the
  // workers' weighted mean, so they never leave the range of those.
  bool averaged = false;
  bool saved = true;         // as in KeyInit
  std::string counter_name;  // likewise; it counts the rounds
};

// All workers must agree. One fragment with no delay in float32 is plain DiLoCo, whose usual
// outer rate and momentum are 0.7 and 0.9.
struct LocalOptions {
  std::uint64_t period = 30;            // H: the steps between two rounds of a fragment
  Coding wire_type = Coding::kFloat32;  // both ways; see parse_wire_type
  float outer_rate = 1;
  // Nesterov's. None: as much as is stable beside that of the workers' own optimizer.
  std::optional<float> outer_momentum;
  float inner_momentum = 0.9F;  // or Adam's first beta
  // The first rounds are plain averages, and the momentum then rises. None: yes, unless the other
  // options ask for plain DiLoCo.
  std::optional<bool> warms_up;
  std::optional<std::uint64_t> fragments;  // at most `period`; none: chosen from it
  // The steps from sending a fragment to merging it, at most `period`; none: chosen from the two
  // above. Under a quorum a reply is merged when it has come.
  std::optional<std::uint64_t> delay;
  // None: a merge gives the new shared weights plus the progress made since sending. Otherwise it
  // mixes: this share of the own weights, and the rest of the shared ones.
  std::optional<float> own_share;
};

// With all set but `own_share`. Throws UsageError for values that make no sense.
LocalOptions completed(LocalOptions options);

// Of completed options, in words that are equal for workers that agree.
std::string describe(const LocalOptions& options);

}  // namespace paceline
