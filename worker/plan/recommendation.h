#pragma once

#include "worker/plan/cost_model.h"

namespace paceline {

// The job with the servers and the wire type that are worth having. Changes are tried from the
// cheapest: a server on every host, 16 bits, 2bit, and then hosts that only serve. The last two
// cost accuracy or hardware, and must gain 10%.
ModelledJob recommend(const ModelledJob& job);

}  // namespace paceline
