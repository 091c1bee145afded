#include "worker/nn/networks.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "common/base/error.h"
#include "worker/nn/architectures.h"

namespace paceline {
namespace {

// With these limits no size of a layer overflows 64 bits.
constexpr int kMaxSide = 1 << 16;
constexpr int kMaxChannels = 1 << 12;
constexpr int kMaxClasses = 1 << 24;

struct Network {
  std::string_view name;
  Graph (*build)(const NetworkOptions&);
  bool torchvision = false;
  int depth = 0;  // if the name states it
};

constexpr std::array<Network, 12> kNetworks = {{
    {"mlp", build_mlp},
    {"lenet", build_lenet},
    {"alexnet", build_alexnet},
    {"resnet", build_resnet_v2},
    {"resnet18", build_torchvision_resnet, true, 18},
    {"resnet34", build_torchvision_resnet, true, 34},
    {"resnet50", build_torchvision_resnet, true, 50},
    {"resnet101", build_torchvision_resnet, true, 101},
    {"resnet152", build_torchvision_resnet, true, 152},
    {"vgg16", build_vgg16, true, 16},
    {"alexnet-tv", build_torchvision_alexnet, true},
    {"convnet", build_convnet},
}};

const Network* find_network(std::string_view name) {
  const auto* found = std::ranges::find(kNetworks, name, &Network::name);
  return found == kNetworks.end() ? nullptr : found;
}

void check_range(const char* what, int value, int limit) {
  if (value < 1 || value > limit)
    fail<UsageError>("{} must be from 1 to {}, not {}", what, limit, value);
}

}  // namespace

std::optional<ResNetStages> imagenet_stages(int depth) {
  const auto basic = [](std::vector<int> units) {
    return ResNetStages{false, 64, {64, 128, 256, 512}, std::move(units)};
  };
  const auto bottleneck = [](std::vector<int> units) {
    return ResNetStages{true, 64, {256, 512, 1024, 2048}, std::move(units)};
  };
  if (depth == 18) return basic({2, 2, 2, 2});
  if (depth == 34) return basic({3, 4, 6, 3});
  if (depth == 50) return bottleneck({3, 4, 6, 3});
  if (depth == 101) return bottleneck({3, 4, 23, 3});
  if (depth == 152) return bottleneck({3, 8, 36, 3});
  if (depth == 200) return bottleneck({3, 24, 36, 3});
  if (depth == 269) return bottleneck({3, 30, 48, 8});
  return std::nullopt;
}

Graph build_network(const NetworkOptions& options) {
  const Network* network = find_network(options.name);
  if (network == nullptr) {
    fail<UsageError>("there is no network '{}'.\nChoose --network from {}.", options.name,
                     fmt::join(network_names(), ", "));
  }
  check_range("the height of the images", options.input.height, kMaxSide);
  check_range("the width of the images", options.input.width, kMaxSide);
  check_range("the number of channels", options.input.channels, kMaxChannels);
  check_range("the number of classes", options.classes, kMaxClasses);
  const float dropout = options.dropout.value_or(0);
  if (const bool valid = dropout >= 0 && dropout < 1; !valid) {
    fail<UsageError>("--dropout must be at least 0 and below 1, not {}", dropout);
  }

  NetworkOptions resolved = options;
  if (network->build != build_resnet_v2) {
    if (options.num_layers != 0 && options.num_layers != network->depth) {
      fail<UsageError>(
          "--num-layers {} does not apply to {}, whose depth is fixed.\n"
          "Leave it out, or use --network resnet.",
          options.num_layers, options.name);
    }
    resolved.num_layers = network->depth;
  }
  Graph graph = network->build(resolved);
  const auto drops = [](const Layer& layer) {
    return std::holds_alternative<Dropout>(layer.operation);
  };
  if (dropout > 0 && std::ranges::none_of(graph.layers(), drops)) {
    fail<UsageError>("--dropout {} does not apply to {}, which has no dropout layer", dropout,
                     options.name);
  }
  return graph;
}

std::vector<std::string> network_names() {
  std::vector<std::string> names;
  names.reserve(kNetworks.size());
  for (const Network& network : kNetworks) names.emplace_back(network.name);
  return names;
}

bool is_torchvision(std::string_view name) {
  const Network* network = find_network(name);
  return network != nullptr && network->torchvision;
}

}  // namespace paceline
