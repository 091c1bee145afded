#pragma once

#include <string>

#include "worker/nn/graph.h"

namespace paceline {

// A JSON array of the layers in forward order, with their inputs, attributes and parameter names:
// enough to rebuild the network elsewhere. docs/reference/checkpoints.md gives the fields.
std::string describe_json(const Graph& graph);

}  // namespace paceline
