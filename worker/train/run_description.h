#pragma once

#include <span>

#include "worker/kvstore/kvstore.h"
#include "worker/nn/graph.h"
#include "worker/train/config/settings.h"
#include "worker/train/input/inputs.h"

namespace paceline {

// The settings in force, as the start of a run prints them and the workers compare them, and the
// text of model.json.
RunDescription describe_run(const Flags& flags, const Settings& settings, const Graph& graph,
                            const KVStore& store, const Inputs& inputs,
                            const Inheritance& inherited, std::span<Device* const> devices);

}  // namespace paceline
