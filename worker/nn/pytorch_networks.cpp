// torchvision's networks and the demo's, under the names of PyTorch's state dictionaries.

#include "common/base/error.h"
#include "worker/nn/architectures.h"
#include "worker/nn/graph_builder.h"

namespace paceline {
namespace {

constexpr BatchNorm kTorchNormRelu{.relu = true};

struct Block {
  std::string prefix;
  int width = 0;
  int stride = 1;
  bool bottleneck = false;
};

std::size_t residual_block(GraphBuilder& net, std::size_t input, const Block& block) {
  const std::string& p = block.prefix;
  // The projection comes first, so that in backward it adds its sparse gradient to the branch's.
  std::size_t shortcut = input;
  if (block.stride != 1 || net.shape(input).channels != block.width) {
    shortcut = net.convolution(p + "downsample.0", input, {block.width, {1, block.stride}});
    shortcut = net.batch_norm(p + "downsample.1", shortcut, {});
  }
  if (!block.bottleneck) {
    std::size_t x = net.convolution(p + "conv1", input, {block.width, {3, block.stride, 1}});
    x = net.batch_norm(p + "bn1", x, kTorchNormRelu);
    x = net.convolution(p + "conv2", x, {block.width, {3, 1, 1}});
    return net.batch_norm(p + "bn2", x, kTorchNormRelu, shortcut);
  }
  std::size_t x = net.convolution(p + "conv1", input, {block.width / 4, {1}});
  x = net.batch_norm(p + "bn1", x, kTorchNormRelu);
  x = net.convolution(p + "conv2", x, {block.width / 4, {3, block.stride, 1}});
  x = net.batch_norm(p + "bn2", x, kTorchNormRelu);
  x = net.convolution(p + "conv3", x, {block.width, {1}});
  return net.batch_norm(p + "bn3", x, kTorchNormRelu, shortcut);
}

}  // namespace

Graph build_torchvision_resnet(const NetworkOptions& options) {
  const std::optional<ResNetStages> stages = imagenet_stages(options.num_layers);
  if (!stages) fail<UsageError>("torchvision has no ResNet with {} layers", options.num_layers);
  GraphBuilder net(options.name, Naming::kPyTorch, options.input);
  std::size_t x = net.convolution("conv1", GraphBuilder::kImages, {stages->stem_width, {7, 2, 3}});
  x = net.max_pool("maxpool", net.batch_norm("bn1", x, kTorchNormRelu), {3, 2, 1});
  for (std::size_t stage = 0; stage < stages->units.size(); ++stage) {
    for (int unit = 0; unit < stages->units[stage]; ++unit) {
      x = residual_block(net, x,
                         {.prefix = fmt::format("layer{}.{}.", stage + 1, unit),
                          .width = stages->widths[stage],
                          .stride = unit == 0 && stage > 0 ? 2 : 1,
                          .bottleneck = stages->bottleneck});
    }
  }
  return net.finish(net.dense("fc", net.average_pool("avgpool", x, 1), {options.classes}));
}

Graph build_vgg16(const NetworkOptions& options) {
  const float rate = options.dropout.value_or(kDefaultDropout);
  GraphBuilder net(options.name, Naming::kPyTorch, options.input);
  std::size_t x = GraphBuilder::kImages;
  int position = 0;  // in torchvision's sequence, where each ReLU has a place of its own
  for (const auto& [width, convolutions] :
       {std::pair{64, 2}, {128, 2}, {256, 3}, {512, 3}, {512, 3}}) {
    for (int i = 0; i < convolutions; ++i, position += 2) {
      x = net.convolution(fmt::format("features.{}", position), x, {width, {3, 1, 1}, true, kRelu});
    }
    x = net.max_pool(fmt::format("features.{}", position++), x, {2, 2});
  }
  x = net.average_pool("avgpool", x, 7);
  x = net.dropout("classifier.2", net.dense("classifier.0", x, {4096, kRelu}), rate);
  x = net.dropout("classifier.5", net.dense("classifier.3", x, {4096, kRelu}), rate);
  return net.finish(net.dense("classifier.6", x, {options.classes}));
}

Graph build_torchvision_alexnet(const NetworkOptions& options) {
  const float rate = options.dropout.value_or(kDefaultDropout);
  GraphBuilder net(options.name, Naming::kPyTorch, options.input);
  std::size_t x =
      net.convolution("features.0", GraphBuilder::kImages, {64, {11, 4, 2}, true, kRelu});
  x = net.max_pool("features.2", x, {3, 2});
  x = net.convolution("features.3", x, {192, {5, 1, 2}, true, kRelu});
  x = net.max_pool("features.5", x, {3, 2});
  x = net.convolution("features.6", x, {384, {3, 1, 1}, true, kRelu});
  x = net.convolution("features.8", x, {256, {3, 1, 1}, true, kRelu});
  x = net.convolution("features.10", x, {256, {3, 1, 1}, true, kRelu});
  x = net.average_pool("avgpool", net.max_pool("features.12", x, {3, 2}), 6);
  x = net.dense("classifier.1", net.dropout("classifier.0", x, rate), {4096, kRelu});
  x = net.dense("classifier.4", net.dropout("classifier.3", x, rate), {4096, kRelu});
  return net.finish(net.dense("classifier.6", x, {options.classes}));
}

Graph build_convnet(const NetworkOptions& options) {
  GraphBuilder net(options.name, Naming::kPyTorch, options.input);
  std::size_t x = net.convolution("conv1", GraphBuilder::kImages, {32, {3, 1, 1}});
  x = net.max_pool("pool1", net.batch_norm("bn1", x, kTorchNormRelu), {2, 2});
  x = net.convolution("conv2", x, {64, {3, 1, 1}});
  x = net.max_pool("pool2", net.batch_norm("bn2", x, kTorchNormRelu), {2, 2});
  x = net.dropout("dropout", net.dense("fc1", x, {128, kRelu}), options.dropout.value_or(0));
  return net.finish(net.dense("fc2", x, {options.classes}));
}

}  // namespace paceline
