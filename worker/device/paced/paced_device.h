#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "worker/device/device.h"

namespace paceline {

// A stand-in for a device that trains on `samples_per_second`, for one replica of one network. It
// does no arithmetic: each layer takes its share of the time, by multiply-adds, a third of it
// forward and two thirds backward. Gradients are noise that follows from the samples' seeds, and
// the metrics are zero. Copies, sums and updates are real, as on the CPU. `changes` has later
// rates, by the number of training passes before them.
std::unique_ptr<Device> make_paced_device(double samples_per_second,
                                          std::map<std::uint64_t, double> changes = {});

}  // namespace paceline
