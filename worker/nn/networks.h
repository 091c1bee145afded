#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/image_shape.h"
#include "worker/nn/graph.h"

namespace paceline {

struct NetworkOptions {
  std::string name;
  int num_layers = 0;  // the depth of "resnet"; 0 for every other network
  ImageShape input;
  int classes = 0;
  std::optional<float> dropout;  // overrides the rate of the network's dropout; 0 turns it off
};

// Allocates nothing large. Throws UsageError for an unknown name, an unsupported depth, images that
// are too small for the network, or a size beyond the limits: 65,536 pixels a side, 4,096 channels
// and 16,777,216 classes.
Graph build_network(const NetworkOptions& options);

std::vector<std::string> network_names();

// Whether the network has torchvision's architecture and parameter names.
bool is_torchvision(std::string_view name);

}  // namespace paceline
