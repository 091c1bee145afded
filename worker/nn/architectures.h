#pragma once

// The networks themselves. build_network checks the options first.

#include "worker/nn/networks.h"

namespace paceline {

inline constexpr float kDefaultDropout = 0.5F;
inline constexpr auto kRelu = Activation::kRelu;

// mxnet_networks.cpp
Graph build_mlp(const NetworkOptions& options);
Graph build_lenet(const NetworkOptions& options);
Graph build_alexnet(const NetworkOptions& options);
Graph build_resnet_v2(const NetworkOptions& options);

// pytorch_networks.cpp
Graph build_torchvision_resnet(const NetworkOptions& options);
Graph build_vgg16(const NetworkOptions& options);
Graph build_torchvision_alexnet(const NetworkOptions& options);
Graph build_convnet(const NetworkOptions& options);

struct ResNetStages {
  bool bottleneck = false;
  int stem_width = 0;
  std::vector<int> widths;  // of each stage's output
  std::vector<int> units;
};

// The four stages of the ImageNet ResNet with `depth` layers, if there is one.
std::optional<ResNetStages> imagenet_stages(int depth);

}  // namespace paceline
