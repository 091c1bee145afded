#pragma once

#include <cstdint>
#include <span>

#include "worker/device/device.h"
#include "worker/nn/graph.h"
#include "worker/train/config/settings.h"

namespace paceline {

// Throws Error, with what would help, if this host's workers and their share of the
// servers need more than `available` bytes, to train or to save the model. It allocates nothing
// large.
// `feeds` is the bytes that one worker's input takes.
void require_room(const Graph& graph, const Flags& flags, const Settings& settings,
                  const RunContext& job, double feeds, std::uint64_t available);

// The same for devices with memory of their own. It counts only what is certain to be needed, so a
// run that passes may still run out while its layers are prepared.
void require_device_room(const Graph& graph, const Flags& flags, const Settings& settings,
                         const RunContext& job, std::span<Device* const> devices);

// The largest pass that a worker with --balance 1 makes room for, from its --batch-size up to four
// times that. Its input takes `feeds` bytes, of which `feed_per_sample` for each sample of a batch.
int largest_batch(const Graph& graph, const Flags& flags, const Settings& settings,
                  const RunContext& job, double feeds, double feed_per_sample,
                  std::uint64_t available, std::span<Device* const> devices);

}  // namespace paceline
