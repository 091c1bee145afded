#pragma once

#include "worker/train/input/inputs.h"

namespace paceline {

// What --test-io 1 does in place of training: loads this worker's batches as fast as they come,
// reports each as a step, reads its share of the validation data once, and closes the store.
void time_loader(const Flags& flags, const Settings& settings, Inputs& inputs, KVStore& store);

}  // namespace paceline
